"""A job leaves nothing in /dev/shm, however its processes end."""

import os
import re
import signal
import sys
import uuid
from pathlib import Path

import pytest
from agent_jobs import THREE_TIMES_FOUR, write_agent_job, write_multiply
from product import Cluster, wait_for
from python_jobs import write_actor_job

# This function body notes the names of OpenMP's file, a segment and a semaphore that it creates.
OCCUPY = f"""
    import ctypes, multiprocessing.shared_memory
    ctypes.CDLL("{sys.prefix}/lib/libomp.so").omp_get_max_threads()
    lock = multiprocessing.get_context("spawn").Lock()
    memory = multiprocessing.shared_memory.SharedMemory(create=True, size=1000)
    globals().setdefault("held", []).append((lock, memory))
    names = [f"__KMP_REGISTERED_LIB_{{os.getpid()}}_{{os.getuid()}}", memory.name]
    names.append("sem." + lock._semlock.name[1:])
    assert all(os.path.exists("/dev/shm/" + name) for name in names)
    with open(os.environ["NAMES"], "a") as file:
        print(*names, file=file)
"""
# A call that is cut short between creating a semaphore and registering it would leak it.
ONLY_ONCE = """
    try:
        os.mkdir(os.environ["NAMES"] + ".once")
    except FileExistsError:
        return a * b"""


@pytest.fixture
def names(product):
    product.env["NAMES"] = str(path := product.write("names", ""))
    return path


def assert_nothing_is_left(product, names):
    wait_for(lambda: not product.processes())
    created = names.read_text().split()
    assert created
    assert [name for name in created if Path("/dev/shm", name).exists()] == []


# UCX then keeps its files for as long as it runs, and not only for the moment after creating them.
KEEP_SEGMENTS = "env.UCX_POSIX_USE_PROC_LINK=n"


def note_segments(product, names):
    maps = "".join(Path(f"/proc/{product.pid_of('policy', r)}/maps").read_text() for r in (0, 1))
    names.write_text(" ".join(re.findall(r"/dev/shm/(ucx_\w+)$", maps, re.MULTILINE)))


def test_ucx_in_ranks_that_are_killed(product, names):
    run = product.start_endless_run("policy.parallel.dp=2", KEEP_SEGMENTS)
    note_segments(product, names)
    os.kill(product.pid_of("policy"), signal.SIGKILL)
    product.finish(run, status=1)
    assert_nothing_is_left(product, names)


def test_ucx_in_ranks_whose_agents_are_killed(product, names):
    cluster = Cluster(product)
    cluster.submit_endless(KEEP_SEGMENTS)
    note_segments(product, names)
    for agent in cluster.agents.values():
        agent.kill()
    cluster.kill_controller()
    assert_nothing_is_left(product, names)


def test_a_new_agent_removes_only_the_segments_that_no_process_holds(product):
    tag = uuid.uuid4().hex[:5]
    modes = {"nccl-a": 0o600, "nccl-h": 0o600, "nccl-u": 0o644, "other-": 0o600}
    abandoned, held, users, other = paths = [Path("/dev/shm", name + tag) for name in modes]
    try:
        with held.open("wb"):
            for path, mode in zip(paths, modes.values(), strict=True):
                path.touch()
                path.chmod(mode)
                path.write_text("data")
            Cluster(product, agents=["n0"])
            assert not abandoned.exists()
            assert all(path.exists() for path in (held, users, other))
    finally:
        for path in paths:
            path.unlink(missing_ok=True)


def test_a_new_agent_removes_only_the_openmp_files_of_processes_that_are_gone(product):
    cluster = Cluster(product, agents=[])
    # Linux never gives out a process id above 2**22.
    pids = 2**22 + os.getpid(), cluster.controller.pid
    gone, live = (Path(f"/dev/shm/__KMP_REGISTERED_LIB_{pid}_{os.getuid()}") for pid in pids)
    try:
        gone.touch()
        live.touch()
        cluster.start_agent("n0")
        cluster.await_nodes(1)
        assert (gone.exists(), live.exists()) == (False, True)
    finally:
        gone.unlink(missing_ok=True)
        live.unlink(missing_ok=True)


def test_a_reward_whose_worker_is_killed(product, names):
    source = f"import os\ndef occupy():{OCCUPY}\noccupy()\ndef score(source, text, truth): return 1"
    run = product.start_endless_run(product.python_reward(source))
    os.kill(product.pid_of("reward"), signal.SIGKILL)
    product.finish(run, status=1)
    assert_nothing_is_left(product, names)


def test_an_actor_and_a_driver_whose_agent_is_killed(product, names):
    source = f"""
import os, time

def occupy():{OCCUPY}
class Occupier(rankherd.Actor):
    def occupy(self):
        occupy()

def main(job):
    occupy()
    job.spawn("gang", Occupier).all.occupy().get()
    time.sleep(1000)
"""
    write_actor_job(product, source, slots=1)
    cluster = Cluster(product, agents=["n0"])
    cluster.submit()
    wait_for(lambda: len(names.read_text().splitlines()) == 2)
    cluster.agents["n0"].kill()
    cluster.kill_controller()
    assert_nothing_is_left(product, names)


@pytest.mark.parametrize(("ending", "status"), [("", 0), ("os._exit(3)", 1)])
def test_a_tool_that_returns_or_ends_its_process(product, names, ending, status):
    episode = write_multiply(product, f"{ONLY_ONCE}{OCCUPY}    {ending}")
    write_agent_job(product, [THREE_TIMES_FOUR], episode)
    product.finish(product.start("run", product.job, "--out", product.out), status=status)
    assert_nothing_is_left(product, names)


def test_a_tool_that_dies_with_a_child_that_ignores_sigterm_and_one_that_has_left_its_group(
    product, names
):
    forks = """
    def linger(leaves):
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        if leaves:
            os.setsid()
        os.write(started, b".")
        time.sleep(1000)

    has_started, started = os.pipe()
    for leaves in (True, False):
        child = multiprocessing.get_context("fork").Process(target=linger, args=[leaves])
        child.start()
        os.read(has_started, 1)
    with open(os.environ["NAMES"] + ".child", "w") as file:
        print(child.pid, file=file)
    os._exit(3)"""
    # The reward returns only once the child in the group has been killed.
    reward = """
import contextlib, os, pathlib, time

def score(completions, **_):
    child = int(pathlib.Path(os.environ["NAMES"] + ".child").read_text())
    with contextlib.suppress(OSError):
        while pathlib.Path(f"/proc/{child}/cmdline").read_bytes():
            time.sleep(0.01)
    return [0] * len(completions)
"""
    episode = write_multiply(product, f"{ONLY_ONCE}{OCCUPY}{forks}") | {"max_failures": 1}
    write_agent_job(product, [THREE_TIMES_FOUR], episode, reward=reward, steps=2)
    product.run()
    assert_nothing_is_left(product, names)


def test_a_resource_tracker_in_an_uninterruptible_sleep_is_spared(product, tmp_path):
    # A wait for the disk cannot be prolonged at will. A process is in the same state while its
    # child of vfork() waits for a FIFO, so such a process stands in for the tracker.
    os.mkfifo(fifo := tmp_path / "fifo")
    forked, survived = tmp_path / "forked", tmp_path / "survived"
    tracker = (
        "from multiprocessing.resource_tracker import main;import os;"
        f"opens = [(os.POSIX_SPAWN_OPEN, 0, f, os.O_CREAT, 0o600) for f in ('{forked}', '{fifo}')];"
        f"os.posix_spawn('/bin/true', ['true'], {{}}, file_actions=opens);os.mkdir('{survived}')"
    )
    starts = f"""
    import pathlib, subprocess, sys
    quiet = dict.fromkeys(["stdout", "stderr"], subprocess.DEVNULL)
    tracker = subprocess.Popen([sys.executable, "-c", {tracker!r}], **quiet)
    stat = pathlib.Path(f"/proc/{{tracker.pid}}/stat")
    while not os.path.exists("{forked}") or ") D " not in stat.read_text():
        time.sleep(0.01)
    os._exit(3)"""
    product.env["NAMES"] = str(tmp_path / "names")
    write_agent_job(product, [THREE_TIMES_FOUR], write_multiply(product, ONLY_ONCE + starts))
    product.finish(product.start("run", product.job, "--out", product.out), status=1)
    with fifo.open("r+b", buffering=0):
        wait_for(lambda: not product.processes())
    assert survived.exists()
