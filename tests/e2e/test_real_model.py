"""SmolLM2-135M-Instruct, from the hub. These run under `tests/run --full`."""

import statistics

import pytest
from product import QUICKSTART, REAL_MODEL, ROOT, read_lines
from replay import replay
from transformers import AutoModelForCausalLM, AutoTokenizer

pytestmark = pytest.mark.full


def quickstart(product, *overrides):
    del product.env["HF_HUB_OFFLINE"]
    product.call("run", QUICKSTART, *overrides, "--out", product.out, patience=1800)


@pytest.mark.parametrize("seed", [0, 1, 2])
def test_the_quickstarts_reward_rises(product, seed):
    quickstart(product, f"seed={seed}")
    rewards = [step["critic/rewards/mean"] for step in product.metrics()]
    assert statistics.mean(rewards[-5:]) - statistics.mean(rewards[:5]) >= 0.3


def test_three_steps_match_plain_pytorch(product):
    quickstart(product, "steps=3", "precision=fp32", "log.gradients=true")
    result = replay(product.out)
    assert result.first_gradient_error < 1e-3
    assert result.grad_norm_error < 1e-3
    assert result.rollout_logprob_error < 1e-3
    assert result.ref_logprob_error < 1e-3

    rows = read_lines(ROOT / "examples/data/addition.jsonl")
    tokenizer = AutoTokenizer.from_pretrained(REAL_MODEL)
    for sample in product.samples():
        messages = [{"role": "user", "content": rows[sample["row"]]["prompt"]}]
        expected = tokenizer.apply_chat_template(messages, add_generation_prompt=True)
        assert sample["prompt_ids"] == expected["input_ids"]
    _, info = AutoModelForCausalLM.from_pretrained(product.out / "model", output_loading_info=True)
    assert not any(info.values())
