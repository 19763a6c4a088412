"""Packs build/bundle as a wheel: pack_wheel.py PREFIX FOLDER.

PREFIX is the conda environment that the programs were built in. The wheel has the Python package,
and in its folder `_installation` the programs and every library but those of pip's PyTorch.
"""

import json
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
BUILD = ROOT / "build/bundle"
INSTALLATION = Path("rankherd/_installation")
# These ranges end with the releases that have been tested. tokenizers 1 has another API.
REQUIREMENTS = ["tokenizers>=0.22,<0.24", "jinja2>=3.1,<4", "huggingface_hub>=1,<2"]
REQUIREMENTS += ["pillow>=12,<14", "pyarrow>=24,<28", "numpy>=2,<3"]
REQUIREMENTS += ["transformers>=5.9,<6", "jmespath>=1,<2", "aiohttp>=3.14,<4", "pydantic>=2,<3"]
# PyTorch brings these, and one process cannot hold two copies of them.
FROM_PYTORCH = re.compile(r"lib(torch|c10|cuda|nccl|gomp)")
PYTORCH_FOLDERS = ["torch/lib", "nvidia/cu13/lib", "nvidia/nccl/lib"]
# A process must share the C++ runtime with PyTorch, and UCX and UCC find their modules by their own
# names. Every other library is renamed, so that it cannot be confused with a copy of the user's.
KEEPS_ITS_NAME = re.compile(r"lib(stdc\+\+|gcc_s|uc[cmpst])")
# UCX and UCC load these by name. Their CUDA modules stay, as in a user's environment. Those for
# InfiniBand would need the host's drivers, and ec_cuda is 73 MiB of kernels that are never started.
MODULES = ["ucc/libucc_[cmt]*.so*", "ucc/libucc_ec_cpu.so*"]
MODULES += ["ucx/libuct_cma.so*", "ucx/libuc[mt]_cuda.so*"]
COMPILED_IN = ["cli11", "cpp-httplib", "nanobind", "nlohmann_json"]


def run(*command: object) -> str:
    return subprocess.check_output(list(map(str, command)), cwd=ROOT, text=True)


class Stager:
    """A Stager copies binaries into an installation, each with the libraries that it needs."""

    def __init__(self, libraries: Path, site_packages: Path) -> None:
        self._libraries = libraries
        self._site_packages = site_packages
        self.installation = site_packages / INSTALLATION
        self.sources: set[Path] = set()

    def add(self, source: Path, name: Path, keep_names: bool = False) -> None:
        target = self.installation / name
        if target.exists():
            return
        self.sources.add(source)
        target.parent.mkdir(parents=True, exist_ok=True)
        what = "--strip-debug" if keep_names else "--strip-unneeded"
        run("x86_64-conda-linux-gnu-strip", what, source, "-o", target)
        # UCX and OpenSSL would load modules from the build's environment on any machine that has
        # its path. Nothing can exist under /dev/null.
        prefix = bytes(self._libraries.parent)
        nowhere = b"/dev/null".ljust(len(prefix), b"/")
        target.write_bytes(target.read_bytes().replace(prefix, nowhere))
        changes = []
        for needed in run("patchelf", "--print-needed", source).split():
            if (self._libraries / needed).exists() and not FROM_PYTORCH.match(needed):
                own = needed if KEEPS_ITS_NAME.match(needed) else f"librankherd-{needed[3:]}"
                self.add(self._libraries / needed, Path("lib", own))
                changes += ["--replace-needed", needed, own] if own != needed else []
        if name.name.startswith("librankherd-"):
            run("patchelf", "--set-soname", name.name, target)
        if changes:
            run("patchelf", *changes, target)
        folders = [target.parent, self.installation / "lib"]
        folders += [self._site_packages / folder for folder in PYTORCH_FOLDERS]
        path = [f"$ORIGIN/{folder.relative_to(target.parent, walk_up=True)}" for folder in folders]
        run("patchelf", "--force-rpath", "--set-rpath", ":".join(path), target)


def stage_licences(prefix: Path, stager: Stager) -> None:
    """Copies the licence of each conda package or vendored library whose code the binaries have."""
    scripts = shutil.ignore_patterns("*.js")
    shutil.copytree(
        ROOT / "third_party",
        stager.installation / "share/licenses",
        ignore=scripts,
        dirs_exist_ok=True,
    )
    for record in prefix.glob("conda-meta/*.json"):
        package = json.loads(record.read_bytes())
        has_library = any(prefix / name in stager.sources for name in package["files"])
        if has_library or package["name"] in COMPILED_IN:
            folder = stager.installation / "share/licenses" / package["name"]
            folder.mkdir(parents=True)
            (folder / "NAME").write_text(f"{package['version']}: {package['license']}\n")
            for text in Path(package["extracted_package_dir"]).glob("info/licenses/**/*"):
                if text.is_file():
                    shutil.copy(text, folder)


def stage(prefix: Path, site_packages: Path, more_programs: Iterable[str] = ()) -> None:
    """Writes what installing the wheel would, apart from its metadata and its command."""
    sources = shutil.ignore_patterns("__pycache__")
    shutil.copytree(ROOT / "python/rankherd", site_packages / "rankherd", ignore=sources)
    stager = Stager(prefix / "lib", site_packages)
    # A job's processes take their Python code from here, whichever interpreter they run in.
    shutil.copytree(ROOT / "python", stager.installation / "share/rankherd/python", ignore=sources)
    programs = [*BUILD.glob("bin/rankherd*"), *(BUILD / "bin" / name for name in more_programs)]
    for binary in [*programs, *BUILD.glob("lib/rankherd/python/*.so")]:
        # The names of a worker's functions are what makes the stack of a hang readable.
        stager.add(binary, binary.relative_to(BUILD), keep_names=binary.name.endswith("worker"))
    for module in (path for pattern in MODULES for path in (prefix / "lib").glob(pattern)):
        # A wheel cannot hold links, and these are the names under which the modules are loaded.
        if re.fullmatch(r"libucc_\w+\.so|libuc[mt]_\w+\.so\.\d+", module.name):
            stager.add(module, module.relative_to(prefix))
    stage_licences(prefix, stager)


def oldest_glibc(folder: Path) -> str:
    """Returns the oldest glibc that has all that the binaries in `folder` use, such as "2_28"."""
    binaries = [*folder.glob("bin/*"), *folder.glob("lib/**/*.so*")]
    needs = run("x86_64-conda-linux-gnu-readelf", "--version-info", *binaries)
    return f"2_{max(int(minor) for minor in re.findall(r'GLIBC_2[.]([0-9]+)', needs))}"


def write_metadata(site_packages: Path) -> None:
    version = re.findall(r"rankherd VERSION (\S+)", (ROOT / "CMakeLists.txt").read_text())[0]
    torch = re.findall(r"pip:(torch==.*)", (ROOT / "environments/gpu-host.txt").read_text())
    folder = site_packages / f"rankherd-{version}.dist-info"
    (folder / "licenses").mkdir(parents=True)
    shutil.copy(ROOT / "LICENSE", folder / "licenses")
    fields = [
        "Metadata-Version: 2.4",
        "Name: rankherd",
        f"Version: {version}",
        "Summary: An actor framework in C++ for reinforcement learning on language models",
        "License-File: LICENSE",
        "Requires-Python: >=3.12",
        *(f"Requires-Dist: {requirement}" for requirement in [*torch, *REQUIREMENTS]),
        "Description-Content-Type: text/markdown",
    ]
    (folder / "METADATA").write_text("\n".join([*fields, "", (ROOT / "README.md").read_text()]))
    tag = f"cp312-abi3-manylinux_{oldest_glibc(site_packages / INSTALLATION)}_x86_64"
    (folder / "WHEEL").write_text(f"Wheel-Version: 1.0\nRoot-Is-Purelib: false\nTag: {tag}\n")
    (folder / "entry_points.txt").write_text(
        "[console_scripts]\nrankherd = rankherd.__main__:main\n"
    )


def main() -> None:
    prefix, output = (Path(argument).resolve() for argument in sys.argv[1:])
    with tempfile.TemporaryDirectory() as folder:
        stage(prefix, Path(folder))
        write_metadata(Path(folder))
        print(run(sys.executable, "-m", "wheel", "pack", folder, "--dest-dir", output), end="")


if __name__ == "__main__":
    main()
