"""The main job on a GPU, whether that is real or simulated."""

import statistics

import pytest
from product import FIXTURES, ROOT, read_lines
from replay import assert_replays

pytestmark = pytest.mark.gpu

WIDE = f"model={FIXTURES / 'wide'}"
SHORT = ["steps=2", "log.gradients=true", "rollout.max_new_tokens=6"]
LAYOUTS = {
    "dp": [WIDE, "policy.parallel.dp=2"],
    "zero3": [WIDE, "policy.parallel={dp: 2, zero: 3}", "rollout.parallel.zero=3"],
    "tp_sp": [WIDE, "policy.parallel={tp: 2, sp: true}", "rollout.parallel.tp=2"],
    "cp": [WIDE, "policy.parallel.cp=2"],
    "pp": [WIDE, "policy.parallel.pp=2", "policy.micro_batch_tokens=100"],
    "ep": [f"model={FIXTURES / 'qwen3_moe'}", "policy.parallel={dp: 2, tp: 2, ep: 4, zero: 2}"],
}
OPTIONS = {
    "offload": [WIDE, "policy.parallel={dp: 2, zero: 1}", "policy.offload=true"],
    "no_cuda_graphs": [WIDE, "rollout.cuda_graphs=false"],
}


def responses(folder):
    return [sample["response_ids"] for sample in read_lines(folder / "samples.jsonl")]


def assert_same_as_on_the_cpu(product, model, *settings):
    product.run(model, *SHORT, *settings, "device=cuda", "--share-gpus")
    result = assert_replays(product.out, steps=2)
    assert result.first_gradient_error < 1e-4
    assert result.entropy_error < 1e-3
    on_gpu, product.out = product.out, product.folder / "cpu"
    product.run(model, *SHORT)
    assert responses(on_gpu) == responses(product.out)


def test_one_rank_learns_in_bf16_which_is_the_default(product):
    result = product.call("run", ROOT / "examples/offline.yaml", "device=cuda")
    assert "in bf16 on cuda" in result.stdout
    metrics = read_lines(product.folder / "runs/offline/metrics.jsonl")
    rewards = [step["critic/rewards/mean"] for step in metrics]
    assert statistics.mean(rewards[:5]) < 0.3
    assert statistics.mean(rewards[-5:]) > 0.8


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_layout_gives_the_result_of_the_cpu(product, layout):
    assert_same_as_on_the_cpu(product, *LAYOUTS[layout])


@pytest.mark.parametrize("option", OPTIONS)
def test_an_option_gives_the_result_of_the_cpu(product, option):
    assert_same_as_on_the_cpu(product, *OPTIONS[option])


@pytest.mark.parametrize("lost", ["policy/0", "driver/0"])
def test_two_ranks_recover_from_a_crash_and_lose_no_step(product, lost):
    job = ["device=cuda", "policy.parallel.dp=2", "steps=4", "recovery.max_restarts=1"]
    product.run(*job, "checkpoint.every=0", f"--inject=crash:{lost}@3", "--share-gpus")
    error = product.only_error()
    assert (error["kind"], error["recovery"].get("steps_lost", 0)) == ("WORKER_CRASHED", 0)
    assert_replays(product.out, steps=4)
