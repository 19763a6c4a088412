"""A controller, two agents, and the commands that talk to them."""

import http.client
import ipaddress
import json
import signal
import stat
from urllib.parse import urlsplit

import psutil
from product import ENDLESS, TOKEN, read_lines, wait_for
from replay import replay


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
    wait_for(lambda: read_lines(product.out / "errors.jsonl"))
    assert cluster.job(job)["error"] == product.only_error()
    assert product.only_error()["kind"] == "NODE_LOST"
    assert {culprit["node"] for culprit in product.only_error()["culprits"]} == {"n1"}

    cluster.start_agent("n1")
    product.call("submit", product.job, "policy.parallel.dp=2", "steps=1", "--wait")


def test_agents_rejoin_a_controller_that_is_started_again(cluster, product):
    cluster.submit_endless()
    cluster.controller.kill()
    wait_for(lambda: not product.job_processes())
    assert "no controller answers at" in product.call("status", status=1).stderr
    cluster.start_controller(cluster.address)
    cluster.await_nodes(2)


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


def test_only_the_token_opens_the_cluster(cluster, product):
    def get(path, token=None):
        connection = http.client.HTTPConnection(urlsplit(cluster.dashboard).netloc)
        connection.request(
            "GET", path, headers={"Authorization": f"Bearer {token}"} if token else {}
        )
        response = connection.getresponse()
        return response.status, response.read()

    assert get("/healthz")[0] == 200
    assert get("/api/status")[0] == get("/api/status", "wrong")[0] == 401
    assert json.loads(get("/api/status", TOKEN)[1]) == product.status()

    del product.env["RANKHERD_TOKEN"]
    assert "the token was refused" in product.call("status", status=1).stderr
    assert "the token was refused" in product.finish(cluster.start_agent("n2"), status=1).stderr
    assert stat.S_IMODE((product.folder / "config/rankherd/token").stat().st_mode) == 0o600


def test_everything_listens_on_loopback(product):
    product.start_endless_run("policy.parallel.dp=2", "--dashboard=:0")
    listening = [
        ipaddress.ip_address(connection.laddr.ip.removeprefix("::ffff:"))
        for process in product.processes()
        for connection in process.net_connections()
        if connection.status == psutil.CONN_LISTEN
    ]
    assert len(listening) >= 5
    assert all(address.is_loopback for address in listening)


def test_simultaneous_runs_get_their_own_ports_and_folders(product):
    for run in [product.start("run", product.job, "steps=1") for _ in range(3)]:
        product.finish(run)
    finished = sorted(path.parent.name for path in product.folder.glob("runs/*/model"))
    assert finished == ["job", "job-2", "job-3"]
