"""Jobs that share a cluster: what waits, why, and for how long."""

import pytest
from product import ENDLESS, Cluster, fetch, parse_time, wait_for

IDLE = ["--inject=hang:driver/0@1", "timeouts.progress=1h"]
"""A job that holds its slots, and leaves the cores to others."""


def test_jobs_start_by_priority_and_a_small_one_fills_the_gap(cluster, product):
    def submit(name, *arguments):
        return cluster.submit(f"name={name}", *arguments, out=product.folder / name)

    first = submit("first", *IDLE)
    large = submit("large", "steps=1", "policy.parallel.dp=2")
    filler = submit("filler", "steps=1")
    assert cluster.await_end(filler)["state"] == "SUCCEEDED"
    late = submit("late", "steps=1")
    wait_for(lambda: cluster.job(late)["waiting_for"] == f"job {large}, which came first")
    urgent = submit("urgent", "steps=1", "policy.parallel.dp=2", "scheduling.priority=1")

    product.call("cancel", first)
    starts = [parse_time(cluster.await_end(job)["started"]) for job in (urgent, large, late)]
    assert starts == sorted(starts)


@pytest.mark.slow
def test_a_job_goes_only_to_nodes_with_its_labels(cluster, product):
    job = cluster.submit("steps=1", "scheduling.labels={gpu: h100, rack: 07}")
    assert "n0 and n1: each lacks the label gpu=h100" in cluster.job(job)["waiting_for"]
    cluster.start_agent("n2", "--label", "gpu=h100", "--label=rack=07")
    assert {actor["node"] for actor in cluster.await_end(job)["actors"]} == {"n2"}
    assert "NAME=VALUE" in product.finish(cluster.start_agent("n3", "--label=gpu"), status=2).stderr


def test_a_group_that_fits_no_node_is_told_each_shortfall_at_once_and_then_fails(product):
    cluster = Cluster(product, slots=2, agents=["n0"])
    cluster.start_agent("n1", "--label=spare=yes")
    cluster.slots = 3
    cluster.start_agent("n2")
    cluster.await_nodes(3)
    layout = ["policy.parallel.dp=4", "scheduling.ranks_together=4"]
    said = product.call("submit", product.job, *layout).stderr
    assert "n0 and n1: each has 2 slots, 2 short of a group; n2 has 3 slots, 1 short of" in said

    result = product.call(
        "submit",
        product.job,
        *layout,
        "timeouts.schedule=1s",
        "--out",
        product.out,
        "--wait",
        status=1,
    )
    assert "UNSCHEDULABLE" in result.stderr
    error = cluster.job(result.stdout.strip())["error"]
    assert error["evidence"]["shortfalls"][1] == "n2 has 3 slots, 1 short of a group"
    assert error == product.only_error()
    product.call("submit", product.job, "steps=1", "--out", product.out, "--wait")


@pytest.mark.slow
def test_a_drained_node_finishes_its_job_and_gets_no_other_even_after_restarts(cluster, product):
    running = cluster.submit(*IDLE)
    assert "n0 is DRAINING" in product.call("drain", "n0").stdout
    draining = product.start("drain", "n0", "--wait")
    assert "n0 is DRAINING" in draining.stdout.readline()
    assert cluster.job(running)["state"] == "RUNNING"
    product.call("cancel", running)
    assert product.finish(draining).stdout == "n0 is DRAINED\n"

    cluster.stop()
    cluster.start_controller(cluster.address)
    cluster.agents = {name: cluster.start_agent(name) for name in cluster.agents}
    wait_for(lambda: [node["state"] for node in product.status()["nodes"]] == ["DRAINED", "READY"])
    job = cluster.submit("steps=1", "policy.parallel.dp=2", out=product.folder / "next")
    assert "n0 is drained" in cluster.job(job)["waiting_for"]
    product.call("drain", "n0", "--undo")
    assert cluster.await_end(job)["state"] == "SUCCEEDED"
    assert "there is no node 'n9'" in product.call("drain", "n9", status=1).stderr


@pytest.mark.simulated
def test_a_slot_whose_gpu_keeps_its_memory_is_set_aside_and_named(product, simulation):
    cluster = Cluster(product, agents=[])
    product.env["CUDA_VISIBLE_DEVICES"] = "1"
    product.start("agent", "--name=n0")
    (load,) = wait_for(lambda: [n["load"] for n in product.status()["nodes"] if "load" in n])
    assert load["gpus"]["name"] == "Simulated GPU 1"
    assert (
        'gpu_utilization_ratio{node="n0",gpu="0"} 0.75' in fetch(cluster.dashboard + "/metrics")[1]
    )

    first = cluster.submit(ENDLESS)
    second = cluster.submit("steps=1", out=product.folder / "second")
    wait_for(lambda: cluster.job(first)["step"] > 0)
    simulation.write("gpu1.used", "2048")
    product.call("cancel", first)
    assert "slot 0 is set aside: GPU 0 still holds 2.0 GiB" in product.call("status").stdout
    wait_for(lambda: "n0 has 0 slots and 1 set aside" in cluster.job(second)["waiting_for"])
    simulation.write("gpu1.used", "0")
    assert cluster.await_end(second)["state"] == "SUCCEEDED"
