"""A controller that is killed, stopped, or short of its disk."""

import contextlib
import os
import random
import resource
import signal
import sqlite3
import time

import psutil
import pytest
from harm import Relay
from outcomes import finished_steps
from product import ENDLESS, FIXTURES, TOKEN, Cluster, cases, fetch, read_lines, wait_for
from replay import replay

GATED_REWARD = """
import os, pathlib, time
def score(source, text, truth):
    pathlib.Path(__file__).with_name("scoring").touch()
    while not pathlib.Path(__file__).with_name("gate").exists(): time.sleep(0.01)
    return len(text)
"""


def pids(job):
    return {actor["pid"] for actor in job["actors"]}


@pytest.mark.slow
def test_a_job_loses_no_step_to_a_controller_that_is_killed_in_mid_step(cluster, product):
    reward = product.python_reward(GATED_REWARD, "timeout: 10m")
    waiting = product.start(
        "submit", product.job, reward, "policy.parallel.dp=2", "--out", product.out, "--wait"
    )
    job = waiting.stdout.readline().strip()
    queued = cluster.submit("steps=1", out=product.folder / "queued")
    wait_for((product.folder / "scoring").exists)
    before = pids(cluster.job(job))

    cluster.kill_controller()
    assert "no controller answers at" in product.call("status", status=1).stderr
    product.write("gate", "")
    wait_for((product.out / "model").exists)
    cluster.start_controller(cluster.address)

    followed = product.finish(waiting).stderr
    assert all(followed.count(f"step {step}/3") == 1 for step in (1, 2, 3))
    assert [line["step"] for line in product.metrics()] == [1, 2, 3]
    assert replay(product.out).grad_norm_error < 1e-3
    assert pids(cluster.job(job)) == before
    assert cluster.await_end(queued)["state"] == "SUCCEEDED"


@pytest.mark.slow
def test_a_job_starts_up_and_trains_through_one_restart_after_another(cluster, product):
    product.env["MY_SECRET"] = "hunter2"
    reward = product.python_reward("import os\ndef score(*_): return len(os.environ['MY_SECRET'])")
    job = cluster.submit(
        reward, "env={MY_SECRET: null}", "steps=20", "placement=separate", "grpo.kl_coef=0"
    )
    queued = cluster.submit(
        reward, "env={MY_SECRET: null}", "steps=1", out=product.folder / "queued"
    )
    dice = random.Random(0)
    restarts = 0
    while restarts < 8 or "ended" not in cluster.job(queued):
        cluster.await_nodes(2)
        time.sleep(dice.uniform(0, 0.1))
        cluster.controller.send_signal(
            dice.choice([signal.SIGKILL, signal.SIGKILL, signal.SIGTERM])
        )
        cluster.controller.wait()
        cluster.start_controller(cluster.address)
        restarts += 1
    assert [cluster.job(one)["state"] for one in (job, queued)] == ["SUCCEEDED"] * 2
    assert [line["step"] for line in product.metrics()] == [*range(1, 21)]
    assert read_lines(product.folder / "queued/metrics.jsonl")[0]["critic/rewards/mean"] == 7


@pytest.mark.parametrize("moment", ["before it is stored", "after it is stored"])
@pytest.mark.slow
def test_a_submit_whose_controller_is_killed_under_it_makes_exactly_one_job(product, moment):
    cluster = Cluster(product, agents=[])
    with contextlib.closing(sqlite3.connect(cluster.state / "controller.db")) as database:
        stored = lambda: database.execute("SELECT count(*) FROM jobs").fetchone()[0]  # noqa: E731
        with Relay(cluster.address, b"marked") as relay:
            relay.swallow = "request" if moment == "before it is stored" else "reply"
            submit = product.start(
                "submit", product.job, "name=marked", "--controller", relay.address
            )
            wait_for(relay.has_swallowed.is_set)
            assert stored() == (moment == "after it is stored")
            cluster.kill_controller()
            relay.swallow = None
            cluster.start_controller(cluster.address)
            (job,) = product.finish(submit).stdout.splitlines()
        assert [one["id"] for one in product.status()["jobs"]] == [job]
        assert stored() == 1


def test_a_fault_while_the_controller_is_away_is_reported_once_it_is_back(cluster, product):
    job = cluster.submit_endless()
    victim = product.pid_of("policy", 1)
    cluster.kill_controller()
    os.kill(victim, signal.SIGKILL)
    wait_for(lambda: not psutil.pid_exists(victim))
    cluster.start_controller(cluster.address)
    error = product.await_error()
    assert (error["kind"], error["culprits"][0]["pid"]) == ("WORKER_CRASHED", victim)

    cluster.kill_controller()
    cluster.start_controller(cluster.address)
    product.call("cancel", job)
    assert cluster.job(job)["error"] == error == product.only_error()
    cluster.await_nodes(2)
    assert "policy/1 is ready" in product.call("logs", job).stdout


# Both pauses are longer than the default of timeouts.node, and the second is as long as the others.
@pytest.mark.parametrize("seconds", cases([12, 60], quick=[12]))
@pytest.mark.slow
def test_a_controller_that_is_stopped_for_long_causes_no_error(cluster, product, seconds):
    slow = product.python_reward("import time\ndef score(*_): return time.sleep(0.05) or 1")
    waiting = product.start(
        "submit", product.job, ENDLESS, slow, "policy.parallel.dp=2", "--out", product.out, "--wait"
    )
    job = waiting.stdout.readline().strip()
    wait_for(lambda: cluster.job(job)["step"] > 0)
    cluster.controller.send_signal(signal.SIGSTOP)
    before = finished_steps(product)
    time.sleep(seconds)
    wait_for(lambda: finished_steps(product) > before + 10)
    meanwhile = finished_steps(product)
    cluster.controller.send_signal(signal.SIGCONT)
    assert any(
        line.startswith("step") and int(line[4:].partition("/")[0]) > meanwhile + 3
        for line in waiting.stderr
    )
    assert product.errors() == []


@pytest.mark.parametrize("successor", [None, "with no state"])
@pytest.mark.slow
def test_processes_end_when_their_controller_is_gone_for_good(product, successor):
    cluster = Cluster(product, slots=2, agents=[])
    cluster.start_agent("n0", f"--controller-timeout={3600 if successor else 3}")
    cluster.submit_endless()
    cluster.kill_controller()
    cluster.state = product.folder / "fresh"
    if successor:
        cluster.start_controller(cluster.address)
        cluster.await_nodes(1)
    wait_for(lambda: not product.job_processes())


@pytest.mark.slow
def test_processes_end_themselves_when_their_agent_cannot(product):
    cluster = Cluster(product, slots=2, agents=[])
    agent = cluster.start_agent("n0", "--controller-timeout=2")
    cluster.submit_endless("--inject=hang:driver/0@2")
    agent.send_signal(signal.SIGSTOP)
    cluster.kill_controller()
    wait_for(lambda: not product.job_processes())


def test_a_restart_with_the_wrong_token_harms_no_job(cluster, product):
    job = cluster.submit_endless()
    cluster.kill_controller()
    product.env["RANKHERD_TOKEN"] = "another"
    assert (
        "another token"
        in product.call("controller", "--listen=:0", "--state", cluster.state, status=2).stderr
    )
    state, cluster.state = cluster.state, product.folder / "fresh"
    cluster.start_controller(cluster.address)
    assert any("the token was refused" in line for line in cluster.agents["n0"].stderr)
    cluster.kill_controller()

    product.env["RANKHERD_TOKEN"], cluster.state = TOKEN, state
    cluster.start_controller(cluster.address)
    step = cluster.job(job)["step"]
    wait_for(lambda: cluster.job(job)["step"] > step + 15)
    cluster.kill_controller()
    product.env["RANKHERD_TOKEN"] = "another"
    cluster.start_controller(cluster.address, "--new-token")


@pytest.mark.slow
def test_a_full_disk_refuses_new_jobs_and_harms_no_running_one(product):
    cluster = Cluster(product, agents=[])
    cluster.kill_controller()
    # Beyond its limit on file size, a write fails as on a full disk.
    cluster.start_controller(
        cluster.address, preexec_fn=lambda: signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    )
    cluster.slots = 2
    cluster.start_agent("n0")
    job = cluster.submit_endless()
    queued = cluster.submit(out=product.folder / "queued")
    resource.prlimit(cluster.controller.pid, resource.RLIMIT_FSIZE, (1, resource.RLIM_INFINITY))
    assert "cannot save its state" in wait_for(lambda: product.status().get("warning"))
    assert "cannot save its state" in product.call("submit", product.job, status=1).stderr
    assert "will not outlast a restart" in product.call("cancel", queued, status=1).stderr
    step = cluster.job(job)["step"]
    wait_for(lambda: cluster.job(job)["step"] > step + 3)

    resource.prlimit(cluster.controller.pid, resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
    wait_for(lambda: "warning" not in product.status())
    cluster.kill_controller()
    cluster.start_controller(cluster.address)
    step = cluster.job(job)["step"]
    wait_for(lambda: cluster.job(job)["step"] > step + 50)
    assert cluster.job(queued)["state"] == "CANCELLED"


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        ("PRAGMA user_version = 3", "has format 3, and this version reads up to 2"),
        ("PRAGMA application_id = 7", "the database of another program"),
        ("UPDATE jobs SET record = x'ff'", "of jobs is damaged"),
        ("DELETE FROM submissions", "has no submission"),
        (None, "not a database"),
    ],
)
def test_a_state_that_cannot_be_read_is_named_and_left_alone(product, damage, message):
    path = restore_format_1(product.folder / "state")
    if damage:
        with contextlib.closing(sqlite3.connect(path, isolation_level=None)) as database:
            database.execute(damage)
    else:
        path.write_text("not what it was" * 100)
    before = path.read_bytes()
    refused = product.call("controller", "--listen=:0", "--state", path.parent, status=1)
    assert message in refused.stderr
    assert str(path) in refused.stderr
    assert path.read_bytes() == before


def restore_format_1(folder):
    folder.mkdir()
    with contextlib.closing(sqlite3.connect(folder / "controller.db")) as database:
        database.executescript((FIXTURES / "controller-state-1.sql").read_text())
    return folder / "controller.db"


def test_a_state_of_format_1_opens_whole(product):
    restore_format_1(product.folder / "controller")
    cluster = Cluster(product, agents=[])
    # This returns once the upgraded state is stored, which the next controller then opens.
    product.call("drain", "n1")
    first = product.status()
    cluster.kill_controller()
    cluster.start_controller(cluster.address)
    status = product.status()
    assert [job["actors"] for job in status["jobs"][:2]] == [j["actors"] for j in first["jobs"][:2]]
    assert [(node["name"], node["state"], node["labels"]) for node in status["nodes"]] == [
        ("n0", "SILENT", {"rack": "a"}),
        ("n1", "DRAINED", {}),
    ]
    done, failed, running, pending = status["jobs"]
    assert (done["state"], done["step"]) == ("SUCCEEDED", 2)
    assert (failed["error"]["kind"], failed["error"]["culprits"][0]["role"]) == (
        "ACTOR_EXCEPTION",
        "policy",
    )
    assert (running["state"], len(running["actors"])) == ("RUNNING", 5)
    assert (pending["state"], pending["priority"]) == ("PENDING", 3)
    assert '"name":"reward"' in fetch(f"{cluster.dashboard}/api/jobs/{done['id']}")[1]
