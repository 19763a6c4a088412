"""A rank that computes wrongly is named, and its work is undone."""

import json
import os
import shutil
import signal

import pytest
from outcomes import outcome, undisturbed
from product import FIXTURES, Cluster, full, labels, wait_for
from recovering import DP, RECOVERS, SEPARATE, hold_a_step, is_held, nodes_of, paced
from safetensors import safe_open

ZERO_3 = "policy.parallel={dp: 2, zero: 3}"


@pytest.mark.parametrize(
    ("layout", "victim", "culprit"),
    [
        ([ZERO_3, "precision=bf16"], "policy/1", "policy/1"),
        ([ZERO_3], "rollout/0", "rollout/0"),
        ([], "reference/0", "reference/0"),
        full([DP], "rollout/1", "policy/1"),
        full([SEPARATE, "reference.offload=true"], "reference/0", "reference/0"),
        full([DP, "algorithm=ppo", "policy.offload=true"], "critic/1", "critic/1"),
        full([DP, "policy.lora={rank: 4}"], "policy/0", "policy/0"),
        full(["policy.parallel={tp: 2, pp: 2}"], "policy/3", "policy/3"),
    ],
)
@pytest.mark.slow
def test_a_changed_weight_is_named_with_its_rank_and_undone(product, layout, victim, culprit):
    said = product.run(*layout, *RECOVERS, f"--inject=corrupt:{victim}@2")
    error = product.only_error()
    assert (error["kind"], error["step"]) == ("SILENT_CORRUPTION", 2)
    assert labels(error["culprits"]) == {culprit}
    assert error["recovery"]["step"] == 1
    tensor = error["evidence"]["tensor"]
    assert tensor in said.stdout + said.stderr
    if not any("lora" in setting for setting in layout):
        with safe_open(FIXTURES / "llama/gradients/model.safetensors", "np") as model:
            assert tensor in list(model.keys())
    assert outcome(product.out) == undisturbed(product, *layout)


TWICE = ["steps=4", "--inject=corrupt:policy/0@2", "--inject=corrupt:policy/0@3"]


def test_a_slot_that_corrupts_twice_is_set_aside(product):
    cluster = Cluster(product, agents=["n0"])
    job = cluster.submit(*TWICE, *RECOVERS)
    wait_for(lambda: "slots in place of" in cluster.job(job).get("waiting_for", ""))
    assert cluster.status()["nodes"][0]["set_aside"]
    cluster.start_agent("n1")
    ended = cluster.await_end(job)
    assert (ended["state"], nodes_of(ended)) == ("SUCCEEDED", ["n1"])
    assert [error["recovery"]["step"] for error in product.errors()] == [1, 2]


@pytest.mark.slow
def test_without_another_slot_the_job_ends_with_its_last_good_step_saved(product):
    said = product.run(*TWICE, "recovery.max_restarts=3", status=1)
    assert "corrupted its data twice" in product.errors()[-1]["hint"]
    assert "saved step 2 for --resume" in said.stdout


def test_a_replica_that_computes_wrongly_with_the_right_weights_is_named(product):
    """A restarted replica reads a config with another epsilon, as if its norms were faulty."""
    cluster = Cluster(product, slots=2)
    model = shutil.copytree(FIXTURES / "llama", product.folder / "model")
    layout = [SEPARATE, "rollout.parallel.dp=2", "grpo.kl_coef=0", "data.prompts_per_step=4"]
    job = cluster.submit(f"model={model}", *layout, "steps=9", paced(product), *RECOVERS)
    hold = hold_a_step(cluster, job)
    wait_for(lambda: is_held(cluster.job(job), 0))
    pinned = product.out / f".job-{job}/model/config.json"
    right = pinned.read_text()
    pinned.write_text(json.dumps(json.loads(right) | {"rms_norm_eps": 10.0}))
    os.kill(product.pid_of("rollout", 1), signal.SIGKILL)
    wait_for(lambda: is_held(cluster.job(job), 1))
    pinned.write_text(right)
    hold.unlink()
    assert cluster.await_end(job)["state"] == "SUCCEEDED"
    error = product.errors()[-1]
    assert (error["kind"], labels(error["culprits"])) == ("SILENT_CORRUPTION", {"rollout/1"})
    assert error["evidence"]["check"] == "sampler gap"
    assert max(step["training/rollout_probs_diff_max"] for step in product.metrics()) < 1e-4


@pytest.mark.parametrize(
    "settings",
    [
        full([f"model={FIXTURES / 'qwen3_moe'}", "policy.parallel={dp: 4, ep: 2}"]),
        full(["policy.parallel={dp: 5}", "rollout={top_k: 3, temperature: 0.3}"]),
        full([DP, SEPARATE, "rollout={max_staleness: 2, parallel: {dp: 2}}"]),
    ],
)
def test_a_healthy_job_in_bf16_raises_no_alarm(product, settings):
    # A CPU without instructions for bf16 takes minutes for these steps.
    job = [product.job, *settings, "precision=bf16", "steps=100", "data.prompts_per_step=10"]
    product.call("run", *job, "--out", product.out, patience=1200)
    assert len(product.metrics()) == 100
