"""Whole jobs in sharded layouts, replayed on one rank by plain PyTorch, and their drills."""

import json
import shutil

import pytest
from product import DEVICES, FIXTURES, Cluster, full, labels, read_lines, wait_for
from replay import assert_replays
from safetensors.torch import load_file

WIDE = [f"model={FIXTURES / 'wide'}", "log.gradients=true", "steps=2"]
CUBE = "policy.parallel={dp: 2, tp: 2, cp: 2, sp: true, zero: 3}"


def assert_gradients_replay(folder):
    result = assert_replays(folder, steps=2)
    assert result.first_gradient_error < 1e-4
    assert result.entropy_error < 1e-3


def responses(folder):
    return [sample["response_ids"] for sample in read_lines(folder / "samples.jsonl")]


@pytest.mark.parametrize(
    ("model", "padding", "layout"),
    [full("llama", 2, "{dp: 1}"), ("wide", 2 - 301, "{tp: 2, sp: true, pp: 2}")],
)
@pytest.mark.slow
def test_the_padding_token_gets_no_gradient_as_an_input(product, model, padding, layout):
    folder = shutil.copytree(FIXTURES / model, product.folder / "model")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({**config, "pad_token_id": padding}))
    product.run(*WIDE, f"model={folder}", f"policy.parallel={layout}")
    assert all(2 in sample["prompt_ids"] for sample in product.samples())
    assert_gradients_replay(product.out)


@pytest.mark.full
def test_sixteen_ranks_draw_the_samples_and_find_the_gradients_of_one(product):
    product.run(
        *WIDE,
        "policy.parallel={tp: 8, cp: 2, sp: true}",
        "policy.activation_checkpointing=true",
        "policy.micro_batch_tokens=150",
        "rollout.parallel.tp=4",
    )
    assert_gradients_replay(product.out)
    assert "lm_head.weight" not in load_file(product.out / "model/model.safetensors")
    sharded = responses(product.out)
    product.out = product.folder / "one"
    product.run(*WIDE)
    assert sharded == responses(product.out)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.slow
def test_each_role_may_have_a_layout_and_workers_of_its_own(product, device):
    product.run(
        *WIDE,
        f"device={device}",
        "placement=separate",
        "policy.parallel={dp: 3, zero: 2}",
        "reference.parallel={cp: 2, zero: 3}",
        "rollout={parallel: {dp: 2, tp: 2, zero: 3}, max_new_tokens: 4}",
        "grpo.mini_batch_prompts=2",
        "--share-gpus",
    )
    assert_gradients_replay(product.out)


@pytest.mark.gpu
def test_on_cuda_all_techniques_together_match_plain_pytorch(product):
    rollout = "rollout={parallel: {tp: 4}, max_new_tokens: 4}"
    recompute = "policy.activation_checkpointing=true"
    product.run(*WIDE, "device=cuda", CUBE, recompute, rollout, "--share-gpus")
    assert_gradients_replay(product.out)


def test_a_tensor_parallel_group_stays_on_one_node(product):
    cluster = Cluster(product, slots=3)
    job = cluster.await_end(cluster.submit("steps=1", "policy.parallel={dp: 2, tp: 2}"))
    assert job["state"] == "SUCCEEDED"
    nodes = {actor["rank"]: actor["node"] for actor in job["actors"] if actor["role"] == "policy"}
    assert nodes[0] == nodes[1] != nodes[2] == nodes[3]


# Rank 7 is in no group with rank 0 that backward uses. That one waits for those who wait for it.
@pytest.mark.parametrize(
    ("drill", "kind"),
    [
        full("crash", "WORKER_CRASHED"),
        full("exception", "ACTOR_EXCEPTION"),
        full("oom", "OUT_OF_MEMORY"),
        full("device_error", "DEVICE_ERROR"),
        full("hang", "WORKER_HUNG"),
        ("skip_collective", "COLLECTIVE_MISMATCH"),
        full("wrong_shape", "COLLECTIVE_MISMATCH"),
        full("non_finite", "NON_FINITE"),
    ],
)
@pytest.mark.slow
def test_a_drill_names_its_rank_from_two_groups_away(product, drill, kind):
    patience = "5s" if drill == "hang" else "1h"
    product.run(CUBE, f"timeouts.progress={patience}", f"--inject={drill}:policy/7@1", status=1)
    error = product.only_error()
    assert error["kind"] == kind
    assert {culprit["rank"] for culprit in error["culprits"]} == {7}
    assert error["culprits"][0]["role"] == "policy"
    assert "policy/0" in labels(error["affected"])
    if drill == "hang":
        (wait,) = [line for line in error["evidence"]["waiting"] if line.startswith("policy/0")]
        assert "policy/7" not in wait
    assert product.processes() == []


@pytest.mark.parametrize(
    ("drill", "kind"),
    [("wrong_shape:reference", "COLLECTIVE_MISMATCH"), full("hang:rollout", "WORKER_HUNG")],
)
@pytest.mark.slow
def test_so_does_a_drill_of_another_role(product, drill, kind):
    layouts = ["policy.parallel={dp: 3, tp: 2, zero: 3}", "rollout.parallel={tp: 2, zero: 3}"]
    product.run(*layouts, "timeouts.progress=5s", f"--inject={drill}/5@1", status=1)
    error = product.only_error()
    assert (error["kind"], labels(error["culprits"])) == (kind, {drill.split(":")[1] + "/5"})


def test_a_slow_rank_two_groups_away_is_the_only_straggler(product):
    product.start_endless_run(CUBE, "--inject", "slow:policy/7@2")
    stragglers = wait_for(lambda: product.status()["jobs"][0]["stragglers"])
    assert [straggler["actor"]["rank"] for straggler in stragglers] == [7]
