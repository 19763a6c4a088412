"""Packs the wheel's contents, the GPU tests and the source: pack_bundle.py PREFIX OUTPUT.

PREFIX is the conda environment that the programs were built in.
"""

import shutil
import sys
import tarfile
import tempfile
from pathlib import Path

from pack_wheel import ROOT, run, stage

LIMIT = 50 << 20
TEST_PROGRAMS = ["model_tests", "cluster_tests", "test-worker", "bench-generate"]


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
        # tests/run-gpu links the host's PyTorch into this folder.
        stage(prefix, folder / "build/site-packages", TEST_PROGRAMS)
        # The programs share much code, which xz finds again and a wheel's zip does not.
        with tarfile.open(output, "w:xz") as bundle:
            bundle.add(folder, folder.name)
    size = output.stat().st_size
    print(f"{output}: {size / (1 << 20):.1f} MiB")
    if size >= LIMIT:
        sys.exit(f"the bundle is over its limit of {LIMIT >> 20} MiB")


if __name__ == "__main__":
    main()
