"""Processes that neither advance nor die, and the waits that are no fault."""

import os
import signal
import time

import pytest
from harm import empty_hub, wedged
from product import BINARY, ENDLESS, FIXTURES, cases, full, labels, wait_for

ACTORS = [("policy", 1), ("reference", 0), ("rollout", 0), ("reward", 0), ("driver", 0)]
SEPARATE = ["placement=separate", "policy.parallel.dp=2", "reference.parallel.dp=1"]
IMPATIENT = "timeouts={progress: 2s, frozen: 2s, node: 2s}"
OUTLAST = 4
"""Seconds that outlast those timeouts, and the grace of a stopped process."""
SLOW_STORAGE = [
    f"env.LD_PRELOAD={BINARY.parent / 'libslow_storage.so'}",
    f"env.SLOW_STORAGE_SECONDS={OUTLAST}",
]


@pytest.mark.parametrize(("role", "rank"), cases(ACTORS, quick=[("policy", 1)]))
@pytest.mark.slow
def test_a_stopped_process_is_frozen_without_a_timeout(product, role, rank):
    run = product.start_endless_run(*SEPARATE, "timeouts={frozen: 1h, progress: 2s}")
    os.kill(product.pid_of(role, rank), signal.SIGSTOP)
    product.finish(run, status=1)
    error = product.only_error()
    assert (error["kind"], labels(error["culprits"])) == ("WORKER_FROZEN", {f"{role}/{rank}"})
    assert error["evidence"]["process_state"].startswith("T (stopped)")
    assert product.processes() == []


@pytest.mark.parametrize(("role", "rank"), cases(ACTORS, quick=[("reward", 0)]))
@pytest.mark.slow
def test_a_wedged_process_is_suspect_and_then_frozen(product, role, rank):
    patience = "9s" if role == "policy" else "3s"
    run = product.start_endless_run(*SEPARATE, f"timeouts={{frozen: {patience}, progress: 2s}}")
    with wedged(product.pid_of(role, rank)):
        if role == "policy":
            assert any("warning: policy/1 has had no heartbeat" in line for line in run.stdout)
        error = product.await_error()
    product.finish(run, status=1)
    assert (error["kind"], labels(error["culprits"])) == ("WORKER_FROZEN", {f"{role}/{rank}"})
    assert "has had no heartbeat for" in error["summary"]


@pytest.mark.parametrize(
    ("sent", "kind"),
    [
        full(signal.SIGKILL, "WORKER_CRASHED"),
        full(signal.SIGSTOP, "WORKER_FROZEN"),
        (None, "WORKER_HUNG"),
    ],
)
def test_killed_stopped_and_blocked_at_step_5_on_two_nodes_are_three_errors(
    cluster, product, sent, kind
):
    drill = "slow" if sent else "hang"
    job = cluster.submit(
        "policy.parallel.dp=2", "steps=9", "timeouts.progress=2s", f"--inject={drill}:policy/1@5"
    )
    if sent:
        wait_for(lambda: "waits in all_reduce #26" in product.call("status", job).stdout)
        os.kill(product.pid_of("policy", 1), sent)
    error = product.await_error()
    assert (error["kind"], error["step"], error["phase"]) == (kind, 5, "train")
    assert [error["culprits"][0][key] for key in ("role", "rank", "node")] == ["policy", 1, "n1"]
    assert error["evidence"]["last_collective"].startswith("all_gather #25 of policy.dp")


@pytest.mark.slow
def test_a_controller_that_keeps_pausing_still_finds_a_frozen_rank(cluster, product):
    cluster.submit_endless()
    os.kill(product.pid_of("policy", 1), signal.SIGSTOP)

    def failed_between_pauses():
        for sent, seconds in ((signal.SIGSTOP, 0.6), (signal.SIGCONT, 1)):
            cluster.controller.send_signal(sent)
            time.sleep(seconds)
        return product.errors()

    assert wait_for(failed_between_pauses)[0]["kind"] == "WORKER_FROZEN"


def test_an_agent_ends_its_processes_once_its_controller_has_long_been_silent(cluster, product):
    for name, agent in cluster.agents.items():
        agent.terminate()
        product.finish(agent)
        cluster.start_agent(name, "--controller-timeout=3")
    cluster.submit_endless("--inject=hang:driver/0@2")
    time.sleep(OUTLAST)
    assert len(product.job_processes()) == 5
    cluster.controller.send_signal(signal.SIGSTOP)
    wait_for(lambda: not product.job_processes())


@pytest.mark.slow
def test_an_agent_that_stops_is_a_lost_node(cluster, product):
    cluster.submit_endless("timeouts.node=2s")
    cluster.agents["n1"].send_signal(signal.SIGSTOP)
    error = product.await_error()
    assert error["kind"] == "NODE_LOST"
    assert "has not been heard for" in error["summary"]
    assert {culprit["node"] for culprit in error["culprits"]} == {"n1"}
    assert [node["state"] for node in product.status()["nodes"]] == ["READY", "LOST"]
    cluster.agents["n1"].send_signal(signal.SIGCONT)
    cluster.await_nodes(2)
    wait_for(lambda: not product.job_processes())


@pytest.mark.parametrize(
    "parts",
    [
        {"job"},
        full({"job", "controller", "run"}),
        {"job", "agent", "controller", "run"},
        full({"controller"}),
    ],
    ids=lambda parts: "+".join(sorted(parts)),
)
def test_what_is_suspended_and_continued_goes_on(product, parts):
    slow_reward = "import time\ndef score(source, text, truth): return time.sleep(0.02) or 1"
    run = product.start_endless_run(
        "policy.parallel.dp=2", IMPATIENT, product.python_reward(slow_reward, "timeout: 3s")
    )
    suspended = [
        p
        for p in product.processes()
        if (p.cmdline()[1] if p.name() == "rankherd" else "job") in parts
    ]
    for process in suspended:
        process.suspend()
    if parts == {"job"}:
        assert any("all suspended" in line for line in run.stdout)
    time.sleep(OUTLAST)
    for process in suspended:
        process.resume()
    steps = len(product.metrics())
    assert any(
        line.startswith("step") and int(line[4:].partition("/")[0]) > steps + 3
        for line in run.stdout
    )
    assert product.errors() == []


@pytest.mark.slow
def test_a_slow_load_fsync_import_and_reward_are_no_errors(product):
    reward = f"""
import time
time.sleep({OUTLAST})
delays = [{OUTLAST}]
def score(source, text, truth): return time.sleep(delays.pop() if delays else 0) or len(text)
"""
    start = time.monotonic()
    product.run("policy.parallel.dp=2", IMPATIENT, *SLOW_STORAGE, product.python_reward(reward))
    assert time.monotonic() - start > 4 * OUTLAST


def test_storage_has_a_deadline_of_its_own(product):
    said = product.run("timeouts.io=2s", *SLOW_STORAGE, status=1).stderr
    assert said.startswith("WORKER_HUNG: driver/0")
    assert f"has been copying {FIXTURES / 'llama'}" in said

    product.run("timeouts.io=2s", *SLOW_STORAGE, "env.SLOW_STORAGE_IN=rankherd-worker", status=1)
    error = product.only_error()
    assert (error["kind"], labels(error["culprits"])) == ("WORKER_HUNG", {"policy/0"})
    assert "has been reading " in error["summary"]
    assert "timeouts.io" in error["hint"]


def test_a_download_has_that_deadline_too(product):
    # The deadline may pass before the first request arrives, so this does not check that one did.
    with empty_hub(product, 404, delays=[1000]):
        result = product.run("model=nobody/model", "timeouts.io=2s", ENDLESS, status=1)
    assert "has been downloading nobody/model" in result.stderr


def test_a_download_outlasts_the_other_timeouts(product):
    delays = [OUTLAST]
    with empty_hub(product, 404, delays):
        result = product.run("model=nobody/model", IMPATIENT, ENDLESS, status=2)
    assert delays == []
    assert "nobody/model" in result.stderr
