"""A cluster on network namespaces that are joined to each other and to nothing else."""

import pytest
from harm import Network
from product import ENDLESS, NetworkedCluster, labels, wait_for
from replay import replay


@pytest.fixture
def network():
    if not Network.possible():
        pytest.skip("needs iproute2, and the right to make network namespaces")
    with Network() as network:
        yield network


@pytest.fixture
def cluster(network, product):
    return NetworkedCluster(product, network)


def test_a_job_trains_across_two_hosts_over_tcp(cluster, product):
    assert "--insecure" in product.call("agent", status=2).stderr
    product.call("submit", product.job, "policy.parallel.dp=2", "--out", product.out, "--wait")
    assert replay(product.out).grad_norm_error < 1e-3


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


@pytest.mark.parametrize("when", ["in a collective", "in a call"])
def test_a_broken_link_names_the_pair_of_nodes(network, cluster, product, when):
    slow = ["--inject", "slow:policy/1@2"] if when == "in a collective" else []
    job = cluster.submit(ENDLESS, "policy.parallel.dp=2", "timeouts.progress=2s", *slow)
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
