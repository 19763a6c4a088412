"""A wait that does not advance is named long before it is an error."""

import json
import os
import signal
import time

import psutil
import pytest
from product import fetch, wait_for

BLOCKS_AT_IMPORT = """
import threading

def connect():
    threading.Event().wait()

connect()
"""


def suspect_of(job):
    return next((actor for actor in job["actors"] if actor["stack"]), None)


@pytest.mark.slow
def test_a_blocked_import_and_a_blocked_write_are_named_with_their_stacks(cluster, product):
    reward = product.python_reward(BLOCKS_AT_IMPORT)
    waiting = product.start("submit", product.job, reward, "--out", "blocked", "--wait")
    importing = waiting.stdout.readline().strip()
    hung = product.folder / "hung"
    hung.mkdir()
    commands = {}
    for name, arguments in [
        ("config.json", ["plan", product.job, f"model={hung}"]),
        ("errors.jsonl", ["explain", hung]),
    ]:
        os.mkfifo(hung / name)
        commands[name] = product.start(*arguments)
    writing = cluster.submit("steps=1000000")
    wait_for(lambda: cluster.job(writing)["step"] > 0)
    # Opening a pipe that nobody reads blocks, as on a mount that hangs.
    os.mkfifo(product.folder / "pipe")
    (product.folder / "pipe").rename(product.out / "metrics.jsonl")

    warning = next(line for line in waiting.stderr if line.startswith("warning"))
    assert "reward/0 has been importing" in warning
    assert "my_reward.py" in warning
    for name, command in commands.items():
        assert f"has been reading {hung / name}" in command.stderr.readline()
    assert any("my_reward.py" in line and "in connect" in line for line in waiting.stderr)
    assert "in connect" in product.call("status", importing).stdout
    suspect = wait_for(lambda: suspect_of(cluster.job(writing)))
    assert (suspect["role"], suspect["state"]) == ("driver", "SUSPECT")
    assert "metrics.jsonl" in suspect["detail"]
    assert "RunFolder::Append" in suspect["stack"]
    _, page = fetch(f"{cluster.dashboard}/api/jobs/{writing}")
    assert suspect_of(json.loads(page)["job"])["stack"] == suspect["stack"]


def test_a_stopped_driver_that_has_no_worker_yet_is_replaced(cluster, product):
    product.run("steps=1", "grpo.kl_coef=0")
    for node in cluster.agents:
        product.call("drain", node)
    job = cluster.submit("--resume", "timeouts.frozen=2s", "recovery.max_restarts=1")
    # A history that cannot be read yet keeps the driver from starting any worker.
    history = product.out / "history.jsonl"
    history.rename(product.folder / "history")
    os.mkfifo(history)
    product.call("drain", "n0", "--undo")
    driver = wait_for(
        lambda: [actor["pid"] for actor in cluster.job(job)["actors"] if actor["pid"]]
    )
    psutil.Process(driver[0]).suspend()
    (product.folder / "history").rename(history)
    ended = cluster.await_end(job)
    assert ended["state"] == "SUCCEEDED"
    assert [incident["kind"] for incident in ended["incidents"]] == ["WORKER_FROZEN"]


@pytest.mark.slow
def test_a_rank_that_is_stopped_when_another_dies_is_named_too(product):
    run = product.start_endless_run("policy.parallel.dp=3")
    stopped, killed = product.pid_of("policy", 1), product.pid_of("policy", 2)
    os.kill(stopped, signal.SIGSTOP)
    time.sleep(0.5)
    os.kill(killed, signal.SIGKILL)
    result = product.finish(run, status=1)
    assert f"(pid {stopped}) is stopped by a signal" in result.stderr + result.stdout
