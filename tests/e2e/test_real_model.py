"""SmolLM2-135M-Instruct, from the hub. These run under `tests/run --full`."""

import os
import statistics

import pytest
from product import QUICKSTART, REAL_MODEL, ROOT, read_lines
from replay import assert_replays, replay
from transformers import AutoModelForCausalLM, AutoTokenizer

pytestmark = pytest.mark.full

LENGTH_REWARD = "def score(solution_str): return len(solution_str)"


def quickstart(product, *overrides):
    del product.env["HF_HUB_OFFLINE"]
    product.call("run", QUICKSTART, *overrides, "--out", product.out, patience=1800)


@pytest.mark.parametrize("seed", [0, 1, 2])
def test_the_quickstarts_reward_rises(product, seed):
    quickstart(product, f"seed={seed}")
    rewards = [step["critic/rewards/mean"] for step in product.metrics()]
    assert statistics.mean(rewards[-5:]) - statistics.mean(rewards[:5]) >= 0.3


def test_ppos_reward_rises(product):
    del product.env["HF_HUB_OFFLINE"]
    product.call("run", ROOT / "examples/ppo.yaml", "--out", product.out, patience=1800)
    rewards = [step["critic/rewards/mean"] for step in product.metrics()]
    assert statistics.mean(rewards[-5:]) - statistics.mean(rewards[:5]) >= 0.3


@pytest.mark.gpu
def test_two_steps_on_a_gpu_match_plain_pytorch(product):
    """RANKHERD_GSM8K may name openai/grade-school-math's train.jsonl, for its longer prompts."""
    settings = ["steps=2", "device=cuda", "precision=fp32", "log.gradients=true"]
    if gsm8k := os.environ.get("RANKHERD_GSM8K"):
        # The model solves hardly any of these, so another reward gives it a gradient.
        settings += [f"data={{train: {gsm8k}, prompt_key: question, prompts_per_step: 4}}"]
        settings += ["rollout.max_new_tokens=32", product.python_reward(LENGTH_REWARD)]
    quickstart(product, *settings)
    result = assert_replays(product.out, steps=2)
    print({name: value for name, value in vars(result).items() if name.endswith("_error")})
    assert result.first_gradient_error < 1e-3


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
