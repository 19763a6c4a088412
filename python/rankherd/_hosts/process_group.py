"""This module kills the children of a process that runs the user's code.

It follows the same rule as KillProcessGroup in common/os/lineage.h, which these processes cannot
call.
"""

import contextlib
import os
import re
import signal
from pathlib import Path


def kill_group(group: int) -> None:
    """Kills the members of a process group, apart from any resource tracker.

    Once all processes that it serves are dead, a resource tracker of multiprocessing removes their
    semaphores and shared memory, and exits. If this process is a member, it may be killed too, but
    only after the others.
    """
    handled = {os.getpid()}
    has_spared = False
    # A process may fork between being listed and being killed.
    while members := _members(group) - handled:
        handled |= members
        for pid in members:
            with contextlib.suppress(OSError):
                if pid != group and _is_resource_tracker(pid):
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


def _is_resource_tracker(pid: int) -> bool:
    # Reading a command line can block if a thread of that process is stuck in the kernel.
    status = Path(f"/proc/{pid}/status").read_bytes()
    if b"\nThreads:\t1\n" not in status or not re.search(rb"\nState:\t[RS]", status):
        return False
    return b".resource_tracker import main;" in Path(f"/proc/{pid}/cmdline").read_bytes()
