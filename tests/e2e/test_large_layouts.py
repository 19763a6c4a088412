"""Whole jobs with pipeline stages and experts: replayed by plain PyTorch, and with their drills."""

import pytest
from outcomes import outcome, undisturbed, weights
from product import DEVICES, FIXTURES, full, labels
from replay import assert_replays, load_model
from safetensors.torch import load_file

MOE = f"model={FIXTURES / 'qwen3_moe'}"


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.slow
def test_a_mixture_of_experts_trains_as_in_pytorch_and_is_exported_as_it_came(product, device):
    product.run(
        MOE,
        f"device={device}",
        "steps=2",
        "log.gradients=true",
        "policy.parallel={dp: 2, pp: 2, ep: 2, zero: 1, stage_layers: [3, 1]}",
        "reference.parallel={tp: 2, pp: 2}",
        "rollout={parallel: {tp: 4}, max_new_tokens: 4}",
        "--share-gpus",
    )
    result = assert_replays(product.out, steps=2)
    assert result.first_gradient_error < 1e-4
    trained = load_model(product.out / "model").state_dict()
    for name, truth in result.policy.state_dict().items():
        assert (trained[name] - truth).abs().mean() < 1e-5, name
    before, after = (
        load_file(f / "model.safetensors") for f in (FIXTURES / "qwen3_moe", product.out / "model")
    )
    assert after.keys() == before.keys()
    product.call("export", product.out, "--to", "again")
    assert weights(product.folder / "again") == weights(product.out / "model")
    assert "stage_layers: [3, 1]" in (product.out / "job.yaml").read_text()


@pytest.mark.parametrize(
    ("layout", "drill", "kind", "culprits", "evidence"),
    [
        ("{pp: 4}", "hang:policy/2", "WORKER_HUNG", {2}, "policy/2 in send(2 to 3)"),
        full("{pp: 4}", "crash:policy/2", "WORKER_CRASHED", {2}, ""),
        # Of two ends that differ, nothing tells which is right.
        full(
            "{pp: 4}", "wrong_shape:policy/2", "COLLECTIVE_MISMATCH", {1, 2}, "micro_batch.0.stream"
        ),
        full("{pp: 4}", "skip_collective:policy/2", "COLLECTIVE_MISMATCH", {1, 2}, "micro_batch.1"),
        ("{cp: 2, tp: 2, ep: 4}", "skip_collective:policy/1", "COLLECTIVE_MISMATCH", {1}, "counts"),
        full("{dp: 3, pp: 2, ep: 3}", "hang:policy/4", "WORKER_HUNG", {4}, "experts.counts"),
        full(
            "{dp: 3, pp: 2, ep: 3}",
            "non_finite:policy/4",
            "NON_FINITE",
            {4},
            "layers.2.mlp.experts",
        ),
        ("{dp: 2, ep: 2}", "non_finite:policy/1", "NON_FINITE", {1}, "mlp.experts"),
        full(
            "{pp: 2, stage_layers: [0, 4]}",
            "non_finite:policy/0",
            "NON_FINITE",
            {0},
            "embed_tokens",
        ),
        full(
            "{pp: 2, stage_layers: [4, 0]}", "non_finite:policy/1", "NON_FINITE", {1}, "model.norm"
        ),
    ],
)
def test_a_drill_is_traced_through_sends_and_experts(
    product, layout, drill, kind, culprits, evidence
):
    patience = "3s" if drill.startswith("hang") else "1h"
    job = [MOE, f"policy.parallel={layout}", "rollout.max_new_tokens=2", "grpo.kl_coef=0"]
    product.run(*job, f"timeouts.progress={patience}", f"--inject={drill}@1", status=1)
    error = product.only_error()
    # A crash takes the colocated rollout rank with it.
    roles = ("policy", "rollout") if kind == "WORKER_CRASHED" else ("policy",)
    expected = {f"{role}/{rank}" for role in roles for rank in culprits}
    assert (error["kind"], labels(error["culprits"])) == (kind, expected)
    assert evidence in str(error)
    assert product.processes() == []


@pytest.mark.parametrize("layout", ["{dp: 4, ep: 2}", full("{dp: 4, pp: 2, ep: 2}")])
@pytest.mark.slow
def test_a_lost_rank_is_refilled_when_only_some_ranks_share_its_experts(product, layout):
    job = [MOE, f"policy.parallel={layout}", "rollout.max_new_tokens=2", "grpo.kl_coef=0"]
    product.run(*job, "recovery.max_restarts=1", "checkpoint.every=0", "--inject=crash:policy/1@2")
    assert product.only_error()["recovery"]["source"] == "the snapshot"
    assert outcome(product.out) == undisturbed(product, *job)
