"""Whatever ends a job, there is one error, and no process is left."""

import os
import re
import signal
from pathlib import Path

import pytest
from harm import MemoryLimit
from product import ENDLESS, PATIENCE, full, labels, wait_for

WITH_GRANDCHILD = """
import os, subprocess
in_own_group = subprocess.Popen(["timeout", "1000", "sleep", "1000"])
in_own_session = subprocess.Popen(["sleep", "1000"], start_new_session=True)
mark = {"RANKHERD_TEST_MARK": os.environ["RANKHERD_TEST_MARK"]}
in_own_world = subprocess.Popen(["/bin/sleep", "1000"], start_new_session=True, env=mark)
def score(source, text, truth): return len(text)
"""


@pytest.mark.parametrize(
    ("role", "rank", "sent"),
    [
        ("policy", 1, signal.SIGKILL),
        full("rollout", 0, signal.SIGSEGV),
        full("reference", 1, signal.SIGABRT),
        full("reward", 0, signal.SIGKILL),
        ("driver", 0, signal.SIGKILL),
    ],
)
def test_a_process_that_dies_is_the_one_culprit(product, role, rank, sent):
    run = product.start_endless_run(
        "placement=separate", "policy.parallel.dp=2", product.python_reward(WITH_GRANDCHILD)
    )
    pid = product.pid_of(role, rank)
    os.kill(pid, sent)
    stderr = product.finish(run, status=1).stderr

    error = product.only_error()
    assert error["kind"] == "WORKER_CRASHED"
    assert error["culprits"] == [{"role": role, "rank": rank, "node": "local", "pid": pid}]
    assert len(error["affected"]) == 6
    assert error["evidence"]["signal"] == sent.name
    # MKL's kernels have no unwind tables, so a stack may end in one.
    whole = re.search(r"^(main|mkl_\w+)$", error["evidence"].get("stack", ""), re.MULTILINE)
    assert bool(whole) == (sent != signal.SIGKILL)
    assert error["step"] >= 1
    assert error["phase"] in ("generate", "score", "reference", "train", "sync")
    assert re.fullmatch(r"\d{4}-\d\d-\d\dT[\d:.]+Z", error["time"])
    assert f"{role}/{rank} on local (pid {pid}) was killed by {sent.name}" in stderr
    assert len(stderr.splitlines()) <= 25
    wait_for(lambda: not product.processes())


@pytest.mark.parametrize(
    ("body", "summary"),
    [
        ("return 1 / 0", "ZeroDivisionError: division by zero"),
        ("return 'good'", "'good', which is not a number"),
        full("return -float('inf')", "returned -inf"),
        ("import os; os._exit(3)", "exited with code 3"),
        ("while True: pass", "no result within 2s"),
        full("import ctypes; ctypes.string_at(1)", "was killed by SIGSEGV"),
    ],
)
def test_a_reward_that_fails_is_never_a_silent_zero(product, body, summary):
    source = f"def score(source, text, truth):\n    {body}\n"
    product.run(product.python_reward(source, "timeout: 2s"), status=1)
    error = product.only_error()
    assert (error["kind"], error["step"], error["phase"]) == ("REWARD_FAILED", 1, "score")
    assert summary in error["summary"]
    assert [culprit["role"] for culprit in error["culprits"]] == ["reward"]
    assert ('my_reward.py", line 2' in error["evidence"].get("traceback", "")) == any(
        word in body for word in ("/", "while", "ctypes")
    )
    wait_for(lambda: not product.processes())


@pytest.mark.parametrize(
    ("body", "kind"),
    [("bytearray(1 << 50)", "OUT_OF_MEMORY"), ("os.kill(os.getpid(), 19)", "WORKER_FROZEN")],
    ids=["memory", "stop"],
)
def test_a_rewards_own_process_has_the_kinds_of_any_other(product, body, kind):
    source = f"import os\ndef score(source, text, truth): {body}"
    product.run(product.python_reward(source, "timeout: 1h"), status=1)
    error = product.only_error()
    assert (error["kind"], labels(error["culprits"])) == (kind, {"reward/0"})


@pytest.mark.slow
def test_a_run_folder_that_blocks_holds_up_no_job(cluster, product):
    blocked = product.start(
        "submit", product.job, ENDLESS, "--out", product.folder / "blocked", "--wait"
    )
    assert any(line.startswith("step") for line in blocked.stderr)
    os.mkfifo(product.folder / "pipe")
    (product.folder / "pipe").replace(product.folder / "blocked/errors.jsonl")
    os.kill(product.pid_of("policy"), signal.SIGKILL)
    product.finish(blocked, status=1)
    product.call(
        "submit", product.job, "--inject=crash:driver/0@1", "--out", product.out, "--wait", status=1
    )
    assert product.only_error()["kind"] == "WORKER_CRASHED"
    cluster.stop()


def test_ranks_that_cannot_reach_each_other_fail_at_the_start(product):
    product.run("policy.parallel.dp=2", "env.UCX_TLS=self", status=1)
    assert product.only_error()["kind"] == "NETWORK_FAULT"
    assert product.only_error()["step"] == 0


def test_a_run_folder_that_cannot_be_written_is_a_storage_failure(product):
    run = product.start_endless_run("checkpoint.max_retries=0")
    full = product.folder / "full"
    full.symlink_to("/dev/full")
    full.replace(product.out / "metrics.jsonl")
    product.finish(run, status=1)
    assert product.only_error()["kind"] == "STORAGE_FAILED"
    assert "metrics.jsonl: No space left" in product.only_error()["summary"]


def test_ctrl_c_leaves_no_process_not_even_a_stopped_one(product):
    run = product.start_endless_run("policy.parallel.dp=2", product.python_reward(WITH_GRANDCHILD))
    worker = product.pid_of("policy", 1)
    os.kill(worker, signal.SIGSTOP)
    os.killpg(run.pid, signal.SIGINT)
    product.finish(run, status=130)
    assert not list(Path("/dev/shm").glob(f"*_{worker}_*"))
    assert product.only_error()["kind"] == "WORKER_FROZEN"
    wait_for(lambda: not product.processes())


def test_a_closed_pipe_cancels_the_job_without_an_error(product):
    run = product.start_endless_run()
    run.stdout.close()
    assert run.wait(PATIENCE) == 130
    assert product.errors() == []


@pytest.mark.parametrize("victim", ["run", "controller", "agent"])
def test_killing_any_supervisor_leaves_no_process(product, victim):
    run = product.start_endless_run(product.python_reward(WITH_GRANDCHILD))
    os.kill(product.pid_of("reward"), signal.SIGSTOP)
    (process,) = [p for p in product.processes() if p.cmdline()[1:2] == [victim]]
    process.kill()
    product.finish(run, status=-signal.SIGKILL if victim == "run" else 1)
    wait_for(lambda: not product.processes())


@pytest.fixture
def memory_limit():
    limit = MemoryLimit()
    if not limit.create():
        limit.remove()
        pytest.skip("needs the right to make a control group, and no swap")
    yield limit
    wait_for(limit.remove)


@pytest.mark.parametrize(
    ("role", "key"),
    [
        ("policy", "micro_batch_tokens"),
        ("rollout", "memory_fraction"),
        ("driver", "prompts_per_step"),
    ],
)
def test_the_kernels_kill_for_memory_is_told_from_any_other(memory_limit, product, role, key):
    run = product.start_endless_run("placement=separate", preexec_fn=memory_limit.enter)
    memory_limit.exhaust(victim=product.pid_of(role))
    assert "killed by the kernel for lack of memory" in product.finish(run, status=1).stderr
    error = product.only_error()
    assert (error["kind"], labels(error["culprits"])) == ("OUT_OF_MEMORY", {f"{role}/0"})
    assert error["evidence"]["peak_bytes"] >= error["evidence"]["held_bytes"] > 1 << 20
    assert key in error["hint"]


@pytest.mark.slow
def test_a_reward_that_fills_the_memory_is_named_with_its_row(memory_limit, product):
    memory_limit.set(3 << 29)
    hog = product.python_reward("def score(source, text, truth): return len(b'x' * (2 << 30))")
    run = product.start(
        "run", product.job, hog, "--out", product.out, preexec_fn=memory_limit.enter
    )
    product.finish(run, status=1)
    error = product.only_error()
    assert (error["kind"], labels(error["culprits"])) == ("OUT_OF_MEMORY", {"reward/0"})
    assert "row" in error["evidence"]


def test_no_grandchild_outlives_its_worker_and_agent_and_a_relaunch_works(cluster, product):
    cluster.submit_endless(product.python_reward(WITH_GRANDCHILD))
    os.kill(product.pid_of("reward"), signal.SIGKILL)
    for agent in cluster.agents.values():
        agent.kill()
    wait_for(lambda: len(product.processes()) == 1)
    for name in cluster.agents:
        cluster.start_agent(name)
    product.call("submit", product.job, "policy.parallel.dp=2", "--wait")


@pytest.mark.slow
def test_a_flood_of_output_is_rotated_and_the_error_comes_once(cluster, product):
    flood = """
import os, signal, sys
def score(source, text, truth):
    for line in range(200_000): print(line, "x" * 1000)
    print("last words", flush=True)
    os.kill(os.getppid(), signal.SIGKILL)
"""
    job = cluster.submit(product.python_reward(flood, "timeout: 110s"))
    assert product.await_error()["evidence"]["log_tail"].endswith("x\nlast words\n")
    logs = list(product.folder.glob(f"n?/logs/{job}/reward-0.log*"))
    assert len(logs) == 2
    assert 32 << 20 < sum(log.stat().st_size for log in logs) <= 64 << 20
    shown = product.call("logs", job, "--actor", "reward/0").stdout
    assert "were rotated out" in shown.partition("\n")[0]
    assert shown.endswith("last words\n")
    cluster.stop()
    product.only_error()
