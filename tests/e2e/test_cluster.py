"""A controller, two agents, and the commands that talk to them."""

import json
import re
import signal
from pathlib import Path

import psutil
import pytest
from product import ENDLESS, Cluster, fetch, full, parse_time, wait_for
from replay import replay


@pytest.mark.slow
def test_a_job_spans_two_agents(cluster, product):
    result = product.call(
        "submit", product.job, "policy.parallel.dp=2", "--out", product.out, "--wait"
    )
    (job_id,) = result.stdout.splitlines()
    job = cluster.job(job_id)
    assert (job["name"], job["state"], job["step"]) == ("job", "SUCCEEDED", 3)
    policy = {(a["rank"], a["node"]) for a in job["actors"] if a["role"] == "policy"}
    assert policy == {(0, "n0"), (1, "n1")}
    assert replay(product.out).grad_norm_error < 1e-3

    assert "[driver/0] " in product.call("logs", job_id).stdout
    log = product.call("logs", job_id, "--actor", "rollout/1").stdout
    assert "rollout/1 is ready" in log
    assert "rollout/0" not in log
    assert (
        "no actor 'policy/2'" in product.call("logs", job_id, "--actor=policy/2", status=1).stderr
    )
    assert "SUCCEEDED  3/3" in product.call("status").stdout
    cluster.stop()
    assert product.processes() == []


@pytest.mark.slow
def test_a_job_waits_for_slots_until_the_one_before_it_is_cancelled(cluster, product):
    first = cluster.submit_endless()
    second = cluster.submit("steps=1", out=product.folder / "second")
    assert cluster.job(second)["state"] == "PENDING"
    assert "waits for 1 slot; 0 of 2 are free" in product.call("status").stdout

    pids = [actor["pid"] for actor in cluster.job(first)["actors"]]
    product.call("cancel", first)
    assert cluster.job(first)["state"] == "CANCELLED"
    assert not any(map(psutil.pid_exists, pids))
    assert "finished step 1 of 1" in product.call("logs", second, "--follow").stdout
    assert cluster.job(second)["state"] == "SUCCEEDED"
    assert "there is no job 'absent'" in product.call("cancel", "absent", status=1).stderr


def test_a_lost_agent_fails_its_job_and_can_rejoin(cluster, product):
    job = cluster.submit_endless()
    cluster.agents["n1"].kill()
    wait_for(product.errors)
    assert cluster.job(job)["error"] == product.only_error()
    assert product.only_error()["kind"] == "NODE_LOST"
    assert {culprit["node"] for culprit in product.only_error()["culprits"]} == {"n1"}

    cluster.start_agent("n1")
    product.call("submit", product.job, "policy.parallel.dp=2", "steps=1", "--wait")


def test_ctrl_c_stops_the_wait_and_not_the_job(cluster, product):
    waiting = product.start("submit", product.job, ENDLESS, "--wait")
    job = waiting.stdout.readline().strip()
    waiting.send_signal(signal.SIGINT)
    product.finish(waiting, status=130)
    assert cluster.job(job)["state"] == "RUNNING"


def test_a_second_controller_or_a_second_node_of_one_name_is_refused(cluster, product):
    same_port = product.call("controller", "--listen", cluster.address, status=1)
    assert "the port is in use" in same_port.stderr
    same_state = product.call("controller", "--listen=:0", "--state=controller", status=1)
    assert "another controller uses" in same_state.stderr
    assert "already connected" in product.finish(cluster.start_agent("n0"), status=2).stderr


@pytest.mark.slow
def test_simultaneous_runs_get_their_own_ports_and_folders(product):
    for run in [product.start("run", product.job, "steps=1") for _ in range(3)]:
        product.finish(run)
    finished = sorted(path.parent.name for path in product.folder.glob("runs/*/model"))
    assert finished == ["job", "job-2", "job-3"]


@pytest.mark.slow
def test_jobs_that_start_at_once_on_one_host_share_no_port(product):
    cluster = Cluster(product, slots=6, agents=["n0"])
    arguments = ["submit", product.job, "steps=1", "policy.parallel.dp=2", "--wait"]
    product.call("drain", "n0")
    submits = [product.start(*arguments) for _ in range(3)]
    wait_for(lambda: len(product.status()["jobs"]) == 3)
    product.call("drain", "n0", "--undo")
    for submit in submits:
        product.finish(submit)
    jobs = product.status()["jobs"]
    assert max(parse_time(job["started"]) for job in jobs) < min(
        parse_time(job["ended"]) for job in jobs
    )
    cluster.stop()


def test_status_can_be_watched_until_a_job_ends(cluster, product):
    job = cluster.submit_endless()
    watch = product.start("status", job, "--watch", "--json")
    first, second = (json.loads(watch.stdout.readline())["jobs"][0] for _ in range(2))
    assert first["step"] <= second["step"]
    product.call("cancel", job)
    assert (
        json.loads(product.finish(watch).stdout.splitlines()[-1])["jobs"][0]["state"] == "CANCELLED"
    )


def test_an_agent_may_start_first_and_reports_its_load(cluster, product):
    cluster.stop()
    agent = cluster.start_agent("early")
    assert any("waiting for the controller" in line for line in agent.stderr)
    cluster.start_controller(cluster.address)
    load = wait_for(lambda: product.status()["nodes"][0].get("load"))
    assert load["memory_bytes"] == psutil.virtual_memory().total
    assert 0 < load["memory_used_bytes"] < load["memory_bytes"]
    assert 1 <= load["cores"] <= psutil.cpu_count()
    assert 0 <= load["cpu_utilization"] <= 1


# Even the status of one job is larger than the 4 MiB that gRPC allows by default.
@pytest.mark.parametrize("jobs", [1, full(2)])
def test_a_very_large_status_comes_whole_in_bounded_memory(product, jobs):
    cluster = Cluster(product, agents=[])
    cluster.start_simulated_nodes(nodes=32 * jobs, slots=512)
    for out in ("one", "two")[:jobs]:
        cluster.submit(
            "policy.parallel.dp=16384", "device=cuda", "timeouts.node=1h", out=product.folder / out
        )
    wait_for(
        lambda: (
            sum(len(job["actors"]) for job in product.status()["jobs"]) == jobs * (3 * 16384 + 1)
        )
    )
    for _ in range(1 if jobs == 1 else 5):
        assert len(fetch(cluster.dashboard + "/api/status")[1]) > jobs * (5 << 20)
    peak = re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{cluster.controller.pid}/status").read_text())
    assert int(peak[1]) << 10 < 500 << 20


@pytest.mark.slow
def test_doctor_checks_a_cluster_and_leaves_busy_slots_alone(cluster, product):
    report = product.call("doctor").stdout
    for check in ("version of n0 and n1", "devices of", "network", "libraries", "training step"):
        assert f"ok    {check}" in report
    assert "shared memory of n0 and n1" in report
    assert re.search(r"ok    all-reduce: .* among 2 ranks on 2 nodes .* [\d.]+ GB/s", report)

    job = cluster.submit_endless()
    assert "skip  2 slots in use" in product.call("doctor").stdout
    assert cluster.job(job)["state"] == "RUNNING"


@pytest.mark.slow
def test_doctor_checks_this_machine_when_no_controller_is_named(product):
    report = product.call("doctor").stdout
    assert "ok    training step" in report
    assert "0 failures" in report
    assert product.processes() == []


@pytest.mark.gpu
def test_doctor_compares_each_gpu_with_the_cpu_and_warns_of_sockets(product):
    cluster = Cluster(product, agents=[])
    product.env["CUDA_VISIBLE_DEVICES"] = "0"
    product.start("agent", "--slots=2", "--share-gpus")
    cluster.await_nodes(1)
    report = product.call("doctor").stdout
    assert "ok    training step: on 2 GPUs" in report
    assert "warn  all-reduce: NCCL fell back to sockets" in report


def test_every_command_has_examples_in_its_help(product):
    commands = re.findall(r"^  ([a-z]+)  ", product.call("--help").stdout, re.MULTILINE)
    assert {"run", "submit", "drain", "doctor", "dashboard"} <= set(commands)
    for command in commands:
        assert f"Examples:\n  rankherd {command}" in product.call(command, "--help").stdout
