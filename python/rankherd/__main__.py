"""This is the `rankherd` command of the wheel. It replaces itself by the real program."""

import os
import signal
import sys
from pathlib import Path


def main() -> None:
    program = Path(__file__).resolve().parent / "_installation/bin/rankherd"
    if not program.exists():
        sys.exit("only the wheel has its programs in the package; run the `rankherd` command")
    # The programs find these libraries relative to themselves.
    packages = program.parents[3]
    needed = ("torch/lib/libtorch_cuda.so", "nvidia/cu13/lib")
    if not all((packages / path).exists() for path in needed):
        sys.exit(
            f"rankherd needs PyTorch's build for CUDA 13 in {packages}, also to run on CPUs; that "
            "is the build that pip installs with rankherd into a fresh virtual environment"
        )
    # Python ignores these two signals, and the program would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    os.environ["RANKHERD_PYTHON"] = sys.executable
    os.execv(program, [str(program), *sys.argv[1:]])


if __name__ == "__main__":
    main()
