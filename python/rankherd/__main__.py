"""This is the `rankherd` command of the wheel. It replaces itself by the real program."""

import os
import signal
import sys
from pathlib import Path


def main() -> None:
    program = Path(__file__).resolve().parent / "_installation/bin/rankherd"
    if not program.exists():
        sys.exit("only the wheel has its programs in the package; run the `rankherd` command")
    # Python ignores these two signals, and the program would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    os.environ["RANKHERD_PYTHON"] = sys.executable
    os.execv(program, [str(program), *sys.argv[1:]])


if __name__ == "__main__":
    main()
