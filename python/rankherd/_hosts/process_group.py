"""Kills a process of the user's code together with the processes that it has started."""

import contextlib
import os
import signal
from pathlib import Path


def kill_group(leader: int) -> None:
    """Kills the process group of `leader`, which may be this process.

    The resource tracker of multiprocessing is spared. Once the others are dead, it removes their
    semaphores and shared memory, and exits.
    """
    handled = {os.getpid()}
    # A process may fork before it is killed, so repeat until a pass finds no new one.
    while members := _members(leader) - handled:
        handled |= members
        for pid in members:
            with contextlib.suppress(OSError):
                if pid == leader or not _is_resource_tracker(pid):
                    os.kill(pid, signal.SIGKILL)
    if leader == os.getpid():
        os.kill(leader, signal.SIGKILL)


def _members(group: int) -> set[int]:
    members = set()
    for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
        with contextlib.suppress(OSError):
            if os.getpgid(pid) == group:
                members.add(pid)
    return members


def _is_resource_tracker(pid: int) -> bool:
    # The status rules out that reading the command line blocks, as in common/os/shared_memory.cc.
    status = Path(f"/proc/{pid}/status").read_bytes()
    return (
        b"\nThreads:\t1\n" in status
        and (b"\nState:\tS" in status or b"\nState:\tR" in status)
        and b"multiprocessing.resource_tracker" in Path(f"/proc/{pid}/cmdline").read_bytes()
    )
