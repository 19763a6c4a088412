"""This module kills the children of a process that runs the user's code.

It follows the same rule as KillProcessGroup in common/os/lineage.h, which these processes cannot
call.
"""

import contextlib
import os
import signal
import threading
import time
from pathlib import Path

_PF_EXITING = 0x4


def kill_group(group: int) -> None:
    """Kills the members of a process group, apart from any resource tracker.

    Once all processes that it serves are dead, a resource tracker of multiprocessing removes their
    semaphores and shared memory, and exits. If this process is a member, it may be killed too, but
    only after the others.
    """
    handled = {os.getpid()}
    has_spared = False
    deadline = time.monotonic() + 1
    # A process may fork between being listed and being killed.
    while members := _members(group) - handled:
        handled |= members
        for pid in members:
            with contextlib.suppress(OSError):
                if pid != group and _is_resource_tracker(pid, deadline):
                    has_spared = True
                else:
                    os.kill(pid, signal.SIGKILL)
    if not has_spared:
        # Unlike the search, killpg() cannot miss a process that keeps forking.
        with contextlib.suppress(OSError):
            os.killpg(group, signal.SIGKILL)


def _members(group: int) -> set[int]:
    members = set()
    for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
        with contextlib.suppress(OSError):
            if os.getpgid(pid) == group:
                members.add(pid)
    return members


def _is_resource_tracker(pid: int, deadline: float) -> bool:
    while True:
        remaining = deadline - time.monotonic()
        # These are the fields of proc_pid_stat(5), from the third on.
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
        state, flags, threads = fields[0], int(fields[6]), int(fields[17])
        if threads != 1 or flags & _PF_EXITING or state not in b"RSD":
            return False
        # State D is usually a short wait for the disk or for a lock. But the process may be stuck
        # in the kernel with the lock on its memory, and then reading its command line blocks too.
        file = Path(f"/proc/{pid}/cmdline")
        command = _read_within(remaining, file) if state == b"D" else file.read_bytes()
        # The command line is empty while the kernel is loading a new program into the process.
        if command or remaining <= 0:
            return b".resource_tracker import main;" in command
        time.sleep(0.001)


def _read_within(seconds: float, file: Path) -> bytes:
    """Returns the file's contents, or nothing if it cannot be read in time."""
    contents = bytearray()

    def read() -> None:
        with contextlib.suppress(OSError):
            contents.extend(file.read_bytes())

    reader = threading.Thread(target=read, daemon=True)
    # The processes that are being killed may have used up the limit on threads.
    with contextlib.suppress(RuntimeError):
        reader.start()
        reader.join(seconds)
    return bytes(contents)
