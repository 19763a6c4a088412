"""./rankherd, with stand-ins for the package manager, curl and CMake."""

import os
import re
import shutil
import subprocess

import pytest
from product import ROOT

TOOLS = (
    "awk bash cat chmod dirname find flock grep mkdir mv nproc readlink rm sha256sum tail touch "
    "uname"
)
PACKAGE_MANAGER = """#!/bin/sh
echo "${0##*/} $*" >> "$CALLS"
mkdir -p "$4/bin"
cat > "$4/bin/cmake" <<'END'
#!/bin/sh
echo "cmake $1" >> "$CALLS"
echo chatter
[ "$1" = --build ] || exit 0
for step in 01 02 11 12 20; do echo "[${step#0}/20] Building"; done
[ -z "$BROKEN" ] || { echo "error: expected a semicolon"; exit 1; }
mkdir -p "$2/bin"
printf '#!/bin/sh\\nprintf "[%%s]" "$@"\\n' > "$2/bin/draft"
chmod +x "$2/bin/draft"
mv "$2/bin/draft" "$2/bin/rankherd"
END
chmod +x "$4/bin/cmake"
"""


class Machine:
    def __init__(self, folder):
        self.folder = folder
        self.bin = folder / "bin"
        self.bin.mkdir()
        for tool in TOOLS.split():
            (self.bin / tool).symlink_to(shutil.which(tool))
        self.env = {
            "PATH": str(self.bin),
            "HOME": str(folder),
            "CALLS": str(folder / "calls"),
            "RANKHERD_FLAVOUR": "cpu",
        }

    def install(self, name, script=PACKAGE_MANAGER):
        (self.bin / name).write_text(script)
        (self.bin / name).chmod(0o755)

    def clone(self, name):
        def ignored(folder, _names):
            return [".git", "build", "deps", "runs", "tests"] if folder == str(ROOT) else []

        return shutil.copytree(ROOT, self.folder / name, ignore=ignored)

    def start(self, clone, *arguments):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        return subprocess.Popen(
            [clone / "rankherd", *arguments], env=self.env, cwd="/", text=True, **pipes
        )

    def calls(self):
        return (self.folder / "calls").read_text().splitlines()


@pytest.fixture
def machine(tmp_path):
    return Machine(tmp_path)


@pytest.mark.parametrize("manager", ["micromamba", "mamba", "conda"])
def test_simultaneous_first_starts_install_once_and_pass_their_arguments_on(machine, manager):
    machine.install(manager)
    clone = machine.clone("a clone")
    for start in [machine.start(clone, "run", "a b", "") for _ in range(3)]:
        assert start.communicate()[0] == "[run][a b][]"
    (install,) = [call for call in machine.calls() if call.startswith(manager)]
    assert f"--prefix {machine.folder}/.cache/rankherd/envs/cpu-" in install
    assert machine.calls().count("cmake --preset") == 1


def test_it_builds_again_only_when_a_source_has_changed(machine):
    machine.install("micromamba")
    clone = machine.clone("clone")
    machine.start(clone).communicate()
    assert machine.start(clone).communicate()[1] == ""

    stamp = (clone / "build/cpu/.built").stat().st_mtime
    os.utime(clone / "common/text.cc", (stamp + 1, stamp + 1))
    machine.start(clone).communicate()
    assert machine.calls().count("cmake --build") == 2


def test_a_build_shows_its_progress_and_the_rest_of_its_output_only_if_it_fails(machine):
    machine.install("micromamba")
    clone = machine.clone("clone")
    machine.env["BROKEN"] = "1"
    failed = machine.start(clone)
    assert "error: expected a semicolon" in failed.communicate()[1]
    assert failed.returncode == 1

    del machine.env["BROKEN"]
    said = machine.start(clone).communicate()[1]
    assert re.findall(r"(\d+)%", said) == ["10", "50", "60", "100"]
    assert "chatter" not in said
    assert "chatter" in (clone / "build/cpu/launcher.log").read_text()


def test_a_second_clone_shares_the_environment_and_the_other_flavour_does_not(machine):
    machine.install("micromamba")
    machine.start(machine.clone("first")).communicate()
    second = machine.clone("second")
    machine.start(second).communicate()
    machine.env["RANKHERD_FLAVOUR"] = "cuda"
    machine.start(second).communicate()
    installs = [call for call in machine.calls() if call.startswith("micromamba")]
    assert ["nccl" in install for install in installs] == [False, True]


@pytest.mark.parametrize("curl", ["exit 6", 'echo "#!/bin/sh" > "$5"'], ids=["offline", "tampered"])
def test_with_no_package_manager_to_be_had_it_says_how_to_install_one(machine, curl):
    machine.install("curl", f"#!/bin/sh\n{curl}\n")
    start = machine.start(machine.clone("clone"))
    assert "cannot fetch micromamba; install it" in start.communicate()[1].splitlines()[-1]
    assert start.returncode == 1
    assert not list(machine.folder.glob(".cache/rankherd/bin/*"))
