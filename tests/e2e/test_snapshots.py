"""Snapshots and kept samples: a fault costs no finished step, on any layout."""

import json
import os
import random
import signal
import time

import pytest
from harm import may_mount
from outcomes import outcome, undisturbed
from product import BINARY, FIXTURES, Cluster, full, wait_for
from recovering import (
    DP,
    RECOVERS,
    SEPARATE,
    hold_a_step,
    is_held,
    nodes_of,
    paced,
    recoveries,
    snapshot_files,
    undisturbed_on,
)

MOE = f"model={FIXTURES / 'qwen3_moe'}"
ZERO_3 = "policy.parallel={dp: 2, zero: 3}"
EVERYTHING = "policy.parallel={dp: 2, cp: 2, tp: 2, sp: true, pp: 2, ep: 2, zero: 3}"


@pytest.mark.parametrize(
    ("ranks", "layout"),
    [
        (2, [ZERO_3, "algorithm=ppo", "grpo.mini_batch_prompts=2"]),
        full(2, [DP, "grpo.update_epochs=2"]),
        full(2, ["policy.parallel={dp: 2, zero: 1}", "policy.offload=true", "precision=bf16"]),
        full(2, ["policy.parallel={dp: 2, zero: 2}", "policy.lora={rank: 4}"]),
        full(4, ["policy.parallel={dp: 2, tp: 2, sp: true}"]),
        full(2, ["policy.parallel.cp=2"]),
        full(2, ["policy.parallel.pp=2"]),
        full(2, [MOE, "policy.parallel={dp: 2, ep: 2}"]),
        full(2, [SEPARATE, "grpo.kl_coef=0"]),
        full(16, [MOE, EVERYTHING, "algorithm=ppo"]),
    ],
)
@pytest.mark.slow
def test_kills_and_the_loss_of_either_node_lose_no_finished_step(product, ranks, layout):
    """Each fault strikes at a random moment of a step, and one is followed by a second at once."""
    chance = random.Random(str(layout))
    cluster = Cluster(product, slots=ranks // 2)
    arguments = [*layout, "steps=24", "rollout.max_new_tokens=4", paced(product)]
    job = cluster.submit(*arguments, "recovery.max_restarts=5", "checkpoint.every=0")

    def kill_a_rank():
        policy = [a for a in cluster.job(job)["actors"] if a["role"] == "policy" and "pid" in a]
        if policy:
            os.kill(chance.choice(policy)["pid"], signal.SIGKILL)
        return bool(policy)

    def lose(node):
        cluster.agents[node].kill()
        cluster.agents[node] = cluster.start_agent(node)

    def strike_twice():
        kill_a_rank()
        wait_for(lambda: cluster.job(job)["state"] == "RECOVERING")
        time.sleep(chance.random() * 2)
        lose("n1")

    for fault in (kill_a_rank, lambda: lose("n0"), strike_twice):
        wait_for(lambda: cluster.job(job)["state"] == "RUNNING")
        step = cluster.job(job)["step"]
        wait_for(lambda: cluster.job(job)["step"] > step)  # noqa: B023
        time.sleep(chance.random() / 10)
        incidents = len(cluster.job(job).get("incidents", []))
        fault()
        wait_for(lambda: len(cluster.job(job).get("incidents", [])) > incidents)  # noqa: B023
    assert cluster.await_end(job)["state"] == "SUCCEEDED"
    assert {lost for _, _, lost in recoveries(product)} == {0}
    assert outcome(product.out) == undisturbed_on(cluster, *arguments)
    wait_for(lambda: not any(map(snapshot_files, cluster.agents.values())))


COUNTING = """
def score(source, text, truth):
    with open({calls!r}, "a") as calls: calls.write("x")
    return len(text)
"""


@pytest.mark.parametrize("layout", [[ZERO_3], [SEPARATE, "rollout.max_staleness=1"]])
@pytest.mark.slow
def test_a_fault_in_training_neither_generates_nor_scores_the_batch_again(product, layout):
    calls = product.folder / "calls"
    job = [*layout, product.python_reward(COUNTING.format(calls=str(calls))), "steps=3"]
    product.env["RANKHERD_LOG_LEVEL"] = "debug"
    product.run(*job, *RECOVERS, "--inject=crash:policy/0@3")
    assert recoveries(product) == [("WORKER_CRASHED", "the snapshot", 0)]
    assert len(calls.read_text()) == 3 * 15
    logs = [log.read_text() for log in (product.out / "logs").rglob("*.log")]
    (rollout, *_) = [log for log in logs if "rollout.generate" in log]
    assert "rollout.generate" not in rollout.rpartition("creating rollout")[2]
    if SEPARATE not in layout:
        assert outcome(product.out) == undisturbed(product, *job)


def test_a_batch_that_follows_kept_ones_finds_the_same_prefix_cache(cluster, product):
    """The reward dies in a step's second round, after the first round was generated and scored."""
    rows = [{"prompt": f"{'a long common start ' * 6}{n}", "answer": "1"} for n in range(12)]
    source = f"""
import os, signal
calls = 0
def score(source, text, truth):
    global calls
    calls += 1
    if calls == 16 and not os.path.exists({str(product.folder / "died")!r}):
        open({str(product.folder / "died")!r}, "w").close()
        os.kill(os.getppid(), signal.SIGKILL)
    return len(text) if "e" in text[:1] else 0
"""
    arguments = [
        f"data={{train: {product.write_rows('rows.jsonl', rows)}, prompts_per_step: 3}}",
        "grpo={drop_equal_groups: true, refill_rounds: 3}",
        product.python_reward(source),
    ]
    cluster.await_end(cluster.submit(*arguments, *RECOVERS))
    assert [kind for kind, _, _ in recoveries(product)] == ["WORKER_CRASHED"]
    assert outcome(product.out) == undisturbed_on(cluster, *arguments)


@pytest.mark.parametrize(
    ("damaged", "source"), [(["n0"], "the snapshot"), full(["n0", "n1"], "the start")]
)
@pytest.mark.slow
def test_a_damaged_copy_of_a_snapshot_is_never_trained_on(cluster, product, damaged, source):
    arguments = [ZERO_3, "steps=6", paced(product)]
    job = cluster.submit(*arguments, *RECOVERS, "timeouts.progress=60s")
    hold = hold_a_step(cluster, job)
    wait_for(lambda: is_held(cluster.job(job), 0))
    wait_for(lambda: cluster.job(job)["step"] == len(product.metrics()))
    for node in damaged:
        for path in snapshot_files(cluster.agents[node]):
            with path.open("r+b") as file:
                file.write(b"damage")
    os.kill(product.pid_of("policy", 1), signal.SIGKILL)
    wait_for(lambda: is_held(cluster.job(job), 1))
    hold.unlink()
    assert cluster.await_end(job)["state"] == "SUCCEEDED"
    assert recoveries(product)[0][1] == source
    assert outcome(product.out) == undisturbed_on(cluster, *arguments)


@pytest.mark.slow
def test_plan_gives_the_memory_that_the_agents_hold(cluster, product):
    nodes = "resources={nodes: 2, slots_per_node: 1}"
    plan = json.loads(product.call("plan", product.job, ZERO_3, nodes, "--json").stdout)
    job = cluster.submit_endless(ZERO_3)
    wait_for(lambda: cluster.job(job)["step"] > 5)
    for agent in cluster.agents.values():
        held = sum(path.stat().st_size for path in snapshot_files(agent))
        assert held == plan["roles"]["policy"]["snapshot_bytes"]


@pytest.mark.skipif(not may_mount(), reason="needs the right to mount")
@pytest.mark.slow
def test_a_job_whose_snapshots_do_not_fit_says_so_and_relies_on_checkpoints(product):
    meminfo = product.write("meminfo", "MemAvailable: 100 kB\n")
    cover = ["--mount", "sh", "-c", 'mount --bind "$0" /proc/meminfo && exec "$@"', meminfo, BINARY]
    job = ["run", product.job, "recovery.max_restarts=1", "--inject=crash:policy/0@3"]
    said = product.finish(product.start(*cover, *job, "--out", product.out, program="unshare"))
    assert "takes no snapshots" in said.stdout.partition("step 1/3")[0]
    assert "of host memory on node local" in said.stdout
    assert recoveries(product) == [("WORKER_CRASHED", "the start", 2)]


def test_a_job_that_loses_its_only_worker_is_saved_from_its_snapshot(product):
    failed = product.run("steps=4", "--inject=crash:policy/0@3", status=1)
    assert "saved step 2 for --resume" in failed.stdout
    product.run("steps=4", "--resume")
    assert outcome(product.out) == undisturbed(product, "steps=4")


@pytest.mark.parametrize(
    "layout", [[ZERO_3], full([DP, MOE]), full([DP, "recovery.snapshots=false"])]
)
@pytest.mark.slow
def test_a_job_shrinks_at_once_and_grows_back_when_the_node_returns(cluster, product, layout):
    arguments = [*layout, "steps=14", paced(product)]
    job = cluster.submit(*arguments, *RECOVERS, "recovery.shrink=true", "timeouts.progress=60s")
    hold = hold_a_step(cluster, job)
    cluster.agents["n1"].kill()
    wait_for(lambda: is_held(cluster.job(job), 1))
    assert nodes_of(cluster.job(job)) == ["n0"]
    cluster.start_agent("n1")
    cluster.await_nodes(2)
    hold.unlink()
    ended = cluster.await_end(job)
    assert (ended["state"], nodes_of(ended)) == ("SUCCEEDED", ["n0", "n1"])
    if "recovery.snapshots=false" not in layout:
        assert recoveries(product) == [("NODE_LOST", "the snapshot", 0)]
    # Another layout only rounds differently, which a lost optimizer state would far exceed.
    metrics, _, _ = undisturbed_on(cluster, *arguments)
    for found, expected in zip(product.metrics(), metrics, strict=True):
        assert found["actor/grad_norm"] == pytest.approx(expected["actor/grad_norm"], rel=1e-3)


@pytest.mark.slow
def test_a_job_that_may_not_grow_waits_and_then_stays_small(cluster, product):
    elastic = ["recovery={shrink: true, grow: false, max_restarts: 1}", "timeouts.schedule=1s"]
    job = cluster.submit(DP, "steps=8", paced(product), *elastic)
    hold = hold_a_step(cluster, job)
    cluster.agents["n1"].kill()
    wait_for(lambda: is_held(cluster.job(job), 1))
    cluster.start_agent("n1")
    cluster.await_nodes(2)
    hold.unlink()
    ended = cluster.await_end(job)
    assert (ended["state"], nodes_of(ended)) == ("SUCCEEDED", ["n0"])
    assert product.only_error()["recovery"]["seconds"] >= 1
    assert len(product.samples()) == 8 * 15


@pytest.mark.slow
def test_drain_moves_a_job_off_its_only_node_without_a_checkpoint(cluster, product):
    arguments = ["steps=12", paced(product)]
    job = cluster.submit(*arguments, "checkpoint.every=0")
    hold = hold_a_step(cluster, job)
    (old,) = nodes_of(cluster.job(job))
    drain = product.start("drain", old, "--move", "--wait")
    assert "DRAINING" in drain.stdout.readline()
    hold.unlink()
    product.finish(drain)
    assert not snapshot_files(cluster.agents[old])
    cluster.agents[old].kill()
    ended = cluster.await_end(job)
    assert ended["state"] == "SUCCEEDED"
    assert {actor["node"] for actor in ended["actors"]} == {"n0", "n1"} - {old}
    assert not (product.out / "checkpoints").exists()
    assert not ended["incidents"]
    assert outcome(product.out) == undisturbed_on(cluster, *arguments)
