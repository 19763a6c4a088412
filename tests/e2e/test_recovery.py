"""Jobs that outlive a fault, and end as if there had been none."""

import os
import random
import signal

import pytest
from outcomes import finished_steps, outcome, undisturbed
from product import Cluster, full, labels, wait_for
from recovering import (
    DP,
    RECOVERS,
    SEPARATE,
    hold_a_step,
    is_held,
    paced,
    recoveries,
    undisturbed_on,
)


@pytest.mark.parametrize(
    ("layout", "drill", "kind", "source"),
    [
        full([DP], "crash:policy/0", "WORKER_CRASHED", "the snapshot"),
        full([DP, "policy.parallel.tp=2"], "hang:policy/3", "WORKER_HUNG", "the snapshot"),
        full([DP, SEPARATE], "crash:rollout/0", "WORKER_CRASHED", "the policy's own state"),
        ([SEPARATE], "device_error:reference/0", "DEVICE_ERROR", "the policy's own state"),
        full([DP], "crash:driver/0", "WORKER_CRASHED", "the policy's own state"),
        ([DP], "hang:driver/0", "WORKER_HUNG", "the policy's own state"),
    ],
)
@pytest.mark.slow
def test_state_that_outlives_a_fault_costs_no_step(product, layout, drill, kind, source):
    job = [*layout, "steps=5"]
    result = product.run(*job, *RECOVERS, f"--inject={drill}@3")
    assert recoveries(product) == [(kind, source, 0)]
    assert kind in result.stdout + result.stderr
    assert "recovered in" in result.stdout
    assert "with 1 restart" in result.stdout
    assert 0 < product.metrics()[-1]["perf/goodput"] < 1
    assert product.processes() == []
    assert outcome(product.out) == undisturbed(product, *job)


@pytest.mark.parametrize("saved", [full(0), 2])
@pytest.mark.slow
def test_without_snapshots_a_lost_shard_goes_back_to_the_checkpoint_or_the_start(product, saved):
    job = [DP, "policy.parallel.zero=3", "steps=6", "recovery.snapshots=false"]
    if saved:
        product.run(*job, f"steps={saved}")
    product.run(*job, *RECOVERS, "--resume", "--inject=crash:policy/1@5")
    source = "the checkpoint" if saved else "the start"
    assert recoveries(product) == [("WORKER_CRASHED", source, 4 - saved)]
    assert outcome(product.out) == undisturbed(product, *job)


@pytest.mark.parametrize("zero", [full(0), 1])
@pytest.mark.slow
def test_kills_and_stops_at_random_moments_change_nothing(product, zero):
    chance = random.Random(zero)
    job = [DP, SEPARATE, f"policy.parallel.zero={zero}", "steps=30", paced(product)]
    run = product.start_endless_run(*job, "recovery.max_restarts=9", "checkpoint.every=3")
    victims = [("policy", 0), ("policy", 1), ("rollout", 0), ("driver", 0)]
    chance.shuffle(victims)
    reached = 0
    for count, victim in enumerate(victims, 1):
        reached = max(reached, finished_steps(product)) + 2
        wait_for(lambda: finished_steps(product) >= reached)  # noqa: B023
        os.kill(product.pid_of(*victim), chance.choice([signal.SIGKILL, signal.SIGSTOP]))
        reached = finished_steps(product) + 1
        errors = product.out / "errors.jsonl"
        wait_for(lambda: errors.read_text().count('"recovery"') == count)  # noqa: B023
    product.finish(run)
    assert {lost for _, _, lost in recoveries(product)} == {0}
    assert [labels(error["culprits"]) for error in product.errors()] == [
        {f"{role}/{rank}"} for role, rank in victims
    ]
    assert product.processes() == []
    assert outcome(product.out) == undisturbed(product, *job)


@pytest.mark.slow
def test_a_second_fault_in_the_same_step_is_no_repetition(cluster, product):
    hold = product.write("hold", "")
    job = cluster.submit(DP, paced(product), *RECOVERS)
    for rank in range(2):
        wait_for(lambda: is_held(cluster.job(job), rank))  # noqa: B023
        os.kill(product.pid_of("policy", rank), signal.SIGKILL)
    wait_for(lambda: is_held(cluster.job(job), 2))
    hold.unlink()
    assert cluster.await_end(job)["state"] == "SUCCEEDED"


@pytest.mark.slow
def test_restarts_are_limited_while_a_job_gets_no_further(cluster, product):
    product.write("hold", "")
    job = cluster.submit(DP, paced(product), *RECOVERS, "recovery.max_restarts=1")
    for rank in range(2):
        wait_for(lambda: is_held(cluster.job(job), rank))  # noqa: B023
        os.kill(product.pid_of("policy", rank), signal.SIGKILL)
    assert "recovery.max_restarts" in cluster.await_end(job)["error"]["hint"]
    assert ["recovery" in error for error in product.errors()] == [True, False]


@pytest.mark.slow
def test_an_error_that_repeats_in_a_step_is_tried_on_another_slot_and_then_no_more(
    cluster, product
):
    product.write("hold", "")
    job = cluster.submit(paced(product), *RECOVERS)
    nodes = []
    for count in range(3):
        wait_for(lambda: is_held(cluster.job(job), count))  # noqa: B023
        (policy,) = [actor for actor in cluster.job(job)["actors"] if actor["role"] == "policy"]
        nodes.append(policy["node"])
        os.kill(policy["pid"], signal.SIGKILL)
    assert "has had this error in step" in cluster.await_end(job)["error"]["hint"]
    assert nodes[0] == nodes[1] != nodes[2]


def test_an_error_in_the_job_itself_is_not_tried_again(product):
    product.run(*RECOVERS, "--inject=exception:policy/0@2", status=1)
    assert "recovery" not in product.only_error()


@pytest.mark.slow
def test_a_lost_node_is_replaced_also_across_a_restart_of_the_controller(cluster, product):
    arguments = [DP, "steps=20", paced(product)]
    job = cluster.submit(*arguments, *RECOVERS)
    hold = hold_a_step(cluster, job)
    survivor = product.pid_of("policy", 0)
    cluster.agents["n1"].kill()
    wait_for(lambda: cluster.job(job).get("waiting_for"))
    assert cluster.job(job)["state"] == "RECOVERING"
    cluster.kill_controller()
    cluster.start_controller(cluster.address)
    cluster.start_agent("n2")
    wait_for(lambda: "recovery" in cluster.job(job)["incidents"][0])
    assert product.pid_of("policy", 0) == survivor
    hold.unlink()
    assert cluster.await_end(job)["state"] == "SUCCEEDED"
    assert recoveries(product) == [("NODE_LOST", "the snapshot", 0)]
    assert "NODE_LOST" in product.call("explain", job).stdout
    assert outcome(product.out) == undisturbed_on(cluster, *arguments)


@pytest.mark.slow
def test_a_driver_that_wakes_after_it_was_replaced_changes_nothing(product):
    cluster = Cluster(product, agents=("n0", "n1", "n2"))
    arguments = [DP, "steps=30", paced(product)]
    job = cluster.submit(*arguments, *RECOVERS, "timeouts.node=2s")
    wait_for(lambda: finished_steps(product) >= 2)
    actors = cluster.job(job)["actors"]
    (home,) = {actor["node"] for actor in actors if actor["role"] == "driver"}
    asleep = [cluster.agents[home].pid, *{a["pid"] for a in actors if a["node"] == home}]
    for pid in asleep:
        os.kill(pid, signal.SIGSTOP)
    reached = finished_steps(product)
    # The driver may have been stopped just before a write to a file that it had open.
    with (product.out / "metrics.jsonl").open("a") as metrics:
        wait_for(lambda: finished_steps(product) > reached + 2)
        metrics.write('{"step": 1}\n')
    # Its agent would end it, and so wakes last.
    for pid in asleep[1:]:
        os.kill(pid, signal.SIGCONT)
    assert cluster.await_end(job)["state"] == "SUCCEEDED"
    os.kill(asleep[0], signal.SIGCONT)
    wait_for(lambda: not product.job_processes())
    assert [error["kind"] for error in product.errors()] == ["NODE_LOST"]
    assert outcome(product.out) == undisturbed_on(cluster, *arguments)


@pytest.mark.slow
def test_without_a_replacement_a_job_fails_and_saves_its_snapshot(cluster, product):
    arguments = [DP, "policy.parallel.zero=3", "steps=8", paced(product)]
    job = cluster.submit(*arguments, "recovery.max_restarts=1", "timeouts.schedule=1s")
    hold = hold_a_step(cluster, job)
    step = cluster.job(job)["step"]
    cluster.agents["n1"].kill()
    assert cluster.await_end(job)["state"] == "FAILED"
    assert [error["kind"] for error in product.errors()] == ["NODE_LOST", "UNSCHEDULABLE"]
    (saved,) = wait_for(lambda: list((product.out / "checkpoints").glob("step-[0-9]")))
    assert int(saved.name.removeprefix("step-")) >= step
    hold.unlink()


@pytest.mark.slow
def test_a_new_driver_takes_large_data_as_the_first_one_read_it(cluster, product):
    rows = [{"prompt": f"{number} + 1 =", "answer": str(number + 1)} for number in range(50_000)]
    settings = [f"data.train={product.write_rows('large.jsonl', rows)}", "steps=5", paced(product)]
    hold = product.write("hold", "")
    job = cluster.submit(*settings, *RECOVERS, "--inject=crash:driver/0@3")
    wait_for(lambda: is_held(cluster.job(job), 0))
    # Without the job's copy of the file, only what the first driver kept can supply the prompts.
    (copy,) = product.out.glob(".job-*/**/large.jsonl")
    copy.write_text("")
    hold.unlink()
    assert cluster.await_end(job)["state"] == "SUCCEEDED"
    assert recoveries(product) == [("WORKER_CRASHED", "the policy's own state", 0)]
    assert outcome(product.out) == undisturbed_on(cluster, *settings)
