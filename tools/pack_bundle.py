"""Packs build/bundle, its libraries and the source: pack_bundle.py PREFIX OUTPUT.

PREFIX is the conda environment that the programs were built in.
"""

import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
BUILD = Path("build/bundle")
LIMIT = 50 << 20
TEST_PROGRAMS = ["model_tests", "cluster_tests", "test-worker", "bench-generate"]
# The host's PyTorch brings these, and one process cannot hold two copies of them.
FROM_PYTORCH = re.compile(r"lib(torch|c10|cuda|nccl|gomp)")
# UCX and UCC load these by name. Their CUDA modules stay, as in a user's environment. Those for
# InfiniBand would need the host's drivers, and ec_cuda is 73 MiB of kernels that are never started.
MODULES = ["ucc/libucc_[cmt]*.so*", "ucc/libucc_ec_cpu.so*"]
MODULES += ["ucx/libuct_cma.so*", "ucx/libuc[mt]_cuda.so*"]
# tests/run-gpu links site-packages to the host's.
SEARCH_PATH = ["lib", "site-packages/torch/lib"]
SEARCH_PATH += [f"site-packages/nvidia/{name}/lib" for name in ("cu13", "nccl")]


def run(*command: object) -> str:
    return subprocess.check_output(list(map(str, command)), cwd=ROOT, text=True)


def strip(source: Path, target: Path, keep_names: bool = False) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    what = "--strip-debug" if keep_names else "--strip-unneeded"
    run("x86_64-conda-linux-gnu-strip", what, source, "-o", target)


def stage_programs(build: Path) -> list[Path]:
    built = ROOT / BUILD / "bin"
    programs = list(built.glob("rankherd*"))
    programs += [built / name for name in TEST_PROGRAMS]
    search_path = ":".join(f"$ORIGIN/../{folder}" for folder in SEARCH_PATH)
    for program in programs:
        staged = build / "bin" / program.name
        # The names of a worker's functions are what makes the stack of a hang readable.
        strip(program, staged, keep_names=program.name.endswith("worker"))
        run("patchelf", "--force-rpath", "--set-rpath", search_path, staged)
    (build / "share/rankherd").mkdir(parents=True)
    (build / "share/rankherd/python").symlink_to("../../../../python")
    return programs


def stage_libraries(libraries: Path, build: Path, programs: list[Path]) -> None:
    """Copies the modules, and all that they and the programs need of the folder `libraries`."""
    users = list(programs)
    for module in (path for pattern in MODULES for path in libraries.glob(pattern)):
        staged = build / "lib" / module.relative_to(libraries)
        if module.is_symlink():
            staged.parent.mkdir(parents=True, exist_ok=True)
            staged.symlink_to(module.readlink())
        else:
            strip(module, staged)
            users.append(module)
    while users:
        for name in run("patchelf", "--print-needed", users.pop()).split():
            source, staged = libraries / name, build / "lib" / name
            if source.exists() and not staged.exists() and not FROM_PYTORCH.match(name):
                strip(source, staged)
                users.append(source)


def stage_source(folder: Path) -> None:
    listing = run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard")
    for name in listing.split("\0"):
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)


def main() -> None:
    prefix, output = map(Path, sys.argv[1:])
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary) / "rankherd"
        stage_source(folder)
        stage_libraries(prefix / "lib", folder / BUILD, stage_programs(folder / BUILD))
        # The programs share much code, which xz finds again and gzip does not.
        with tarfile.open(output, "w:xz") as bundle:
            bundle.add(folder, folder.name)
    size = output.stat().st_size
    print(f"{output}: {size / (1 << 20):.1f} MiB")
    if size >= LIMIT:
        sys.exit(f"the bundle is over its limit of {LIMIT >> 20} MiB")


if __name__ == "__main__":
    main()
