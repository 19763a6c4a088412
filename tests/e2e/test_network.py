"""A cluster on network namespaces that are joined to each other and to nothing else."""

import re

import pytest
from harm import ip
from outcomes import finished_steps, newest_checkpoint
from product import ENDLESS, NetworkedCluster, full, labels, wait_for
from replay import replay


@pytest.fixture
def cluster(network, product):
    return NetworkedCluster(product, network)


def test_a_job_trains_across_two_hosts_over_tcp(cluster, product):
    assert "--insecure" in product.call("agent", status=2).stderr
    product.call("submit", product.job, "policy.parallel.dp=2", "--out", product.out, "--wait")
    assert replay(product.out).grad_norm_error < 1e-3


@pytest.mark.slow
def test_a_node_that_is_cut_off_is_lost_and_its_peers_are_not_blamed(network, cluster, product):
    job = cluster.submit_endless("timeouts={node: 4s, progress: 2s}")
    network.plug("n1", False)
    error = product.await_error()
    assert (error["kind"], error["evidence"]["node"]) == ("NODE_LOST", "n1")
    assert labels(error["culprits"]) == {"policy/1", "reference/1", "rollout/1"}
    assert error["evidence"]["last_contact"] < error["time"]

    # Its agent learns of that once it is back, ends what it had, and joins again.
    network.plug("n1", True)
    cluster.await_nodes(2)
    wait_for(lambda: not product.job_processes())
    assert cluster.job(job)["error"] == error


@pytest.mark.parametrize(
    "when", [full("in a collective"), full("in a call"), "while the driver polls"]
)
@pytest.mark.slow
def test_a_broken_link_names_the_pair_of_nodes(network, cluster, product, when):
    slow = ["--inject", "slow:policy/1@2"] if when == "in a collective" else []
    layout = ["policy.parallel.dp=2"]
    if when == "while the driver polls":
        layout = ["placement=separate", "grpo.kl_coef=0", "rollout.max_staleness=1"]
        layout += [product.python_reward("def score(a, b, c): return len(b)")]
    job = cluster.submit(ENDLESS, *layout, "timeouts.progress=2s", *slow)
    wait_for(lambda: cluster.job(job)["step"] > 0)
    if slow:
        wait_for(lambda: "waits in all_reduce" in product.call("status", job).stdout)
    network.link_nodes(False)
    error = product.await_error()
    assert error["kind"] == "NETWORK_FAULT"
    assert not slow or "all ranks have entered all_reduce" in error["summary"]
    evidence = error["evidence"]
    pairs = [line.partition(" at ")[0] for line in evidence["unreachable"]]
    assert pairs == ["n0 cannot reach n1", "n1 cannot reach n0"]
    assert evidence["adapters"]["n1"][0] == "eth0 (10.0.0.3): up"
    assert "UCX" in evidence["transport"]
    wait_for(lambda: not product.job_processes())


@pytest.mark.parametrize("kind", [full("NODE_LOST"), "NETWORK_FAULT"])
@pytest.mark.slow
def test_a_job_goes_on_once_the_network_is_back(network, cluster, product, kind):
    job = cluster.submit_endless("timeouts={node: 4s, progress: 2s}", "recovery.max_restarts=3")
    connect = network.link_nodes if kind == "NETWORK_FAULT" else lambda on: network.plug("n1", on)
    connect(False)
    assert product.await_error()["kind"] == kind
    reached = cluster.job(job)["step"]
    connect(True)
    wait_for(lambda: cluster.job(job)["step"] > reached + 1)
    assert "recovery" in product.only_error()


@pytest.mark.slow
def test_the_survivors_of_a_node_that_stays_cut_off_keep_their_processes(network, product):
    cluster = NetworkedCluster(product, network, agents=network.ADDRESSES)
    job = cluster.submit_endless("timeouts.node=4s", "recovery.max_restarts=1")
    survivor, victim = (a for a in cluster.job(job)["actors"] if a["role"] == "policy")
    network.plug(victim["node"], False)
    assert product.await_error()["kind"] == "NODE_LOST"
    wait_for(lambda: "recovery" in product.only_error())
    assert product.pid_of("policy") == survivor["pid"]


@pytest.mark.parametrize("fate", ["unroutable", full("swallowed")])
def test_an_address_that_peers_cannot_reach_is_named_with_its_interface(network, product, fate):
    cluster = NetworkedCluster(product, network, agents=["n0"])
    ip(f"-n {network.namespaces['n1']} link add ib0 type bridge")
    ip(f"-n {network.namespaces['n1']} address add 192.168.7.3/24 dev ib0")
    ip(f"-n {network.namespaces['n1']} link set ib0 up")
    if fate == "swallowed":
        ip(f"-n {network.namespaces['n0']} route add 192.168.7.0/24 via {network.ADDRESSES['n1']}")
        network.firewall("n1", 'iifname "eth0" ip daddr 192.168.7.3 drop')
    cluster.start_agent("n1", "--address=192.168.7.3")
    cluster.await_nodes(2)

    doctor = product.call("doctor", status=1).stdout
    assert re.search(r"FAIL  network: n0 cannot reach n1 at 192.168.7.3:.*ib0", doctor)
    cluster.submit("policy.parallel.dp=2")
    error = product.await_error()
    assert error["kind"] == "NETWORK_FAULT"
    assert re.match(
        r"n0 cannot reach n1 at 192.168.7.3:\d+ \(its interface ib0\)", error["summary"]
    )


@pytest.mark.slow
def test_an_agent_beside_its_controller_leaves_loopback_for_a_job_that_spans_nodes(
    network, product
):
    cluster = NetworkedCluster(product, network, agents=["n1"])
    cluster.start_agent("head", "--controller=localhost:7470")
    cluster.await_nodes(2)
    assert "ok    network: each node reaches 1 other" in product.call("doctor").stdout
    product.call("submit", product.job, "policy.parallel.dp=2", "steps=1", "--wait")


def test_an_agent_waits_for_a_route_to_its_controller(network, product):
    ip(f"-n {network.namespaces['n0']} link set eth0 down")
    cluster = NetworkedCluster(product, network, agents=[])
    agent = cluster.start_agent("n0")
    assert any("has no route" in line for line in agent.stderr)
    ip(f"-n {network.namespaces['n0']} link set eth0 up")
    cluster.await_nodes(1)
    assert product.status()["nodes"][0]["address"] == network.ADDRESSES["n0"]


@pytest.mark.slow
def test_a_link_that_stops_in_the_middle_of_a_snapshot_is_a_network_fault(network, product):
    network.shrink_send_buffers()
    cluster = NetworkedCluster(product, network)
    cluster.submit_endless("timeouts={node: 3s, progress: 3s}")
    # As where MTUs do not match, small packets still arrive, so the copy begins and then stops.
    port = network.port_of("n1", cluster.agents["n1"].pid)
    network.firewall("n1", f"tcp dport {port} meta length > 1000 drop")
    error = product.await_error()
    assert (error["kind"], error["culprits"]) == ("NETWORK_FAULT", [])
    assert "there is no connection to the agent of node n1" in error["summary"]


@pytest.mark.slow
def test_an_agent_lets_its_job_save_when_the_controller_s_host_vanishes(network, product):
    network.shrink_send_buffers()
    cluster = NetworkedCluster(product, network, slots=2, agents=[])
    agent = cluster.start_agent("n0", "--controller-timeout=5")
    cluster.submit_endless("checkpoint.every=0")
    network.plug("n0", False)
    wait_for(lambda: not product.job_processes())
    assert newest_checkpoint(product.out) == finished_steps(product) > 0
    agent.terminate()
    product.finish(agent)


@pytest.mark.full
def test_a_submission_that_stops_halfway_does_not_hang(network, cluster, product):
    network.shrink_send_buffers()
    network.firewall("head", "tcp dport 7470 meta length > 1000 drop")
    product.namespace = network.namespaces["n0"]
    reward = product.python_reward("#" * 100_000 + "\ndef score(a, b, c): return 0")
    result = product.call("submit", product.job, reward, status=1)
    assert "did not answer in 15s" in result.stderr
