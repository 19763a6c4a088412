"""Whole jobs with each variant of the algorithm, held to plain PyTorch."""

import json

import pytest
from product import FIXTURES, cases
from replay import assert_replays
from tokenizers import Tokenizer

SPREAD = "def score(source, text, truth): return len(set(text)) / 4"
TWO_UPDATES = ["grpo.mini_batch_prompts=2", "optimizer.lr=0.004"]
RECIPES = {
    "dr_grpo": ["grpo.advantage=dr-grpo", "grpo.loss=seq-mean-token-sum-norm"],
    "rloo_with_entropy": [
        "grpo.advantage=rloo",
        "grpo.loss=seq-mean-token-mean",
        "grpo.entropy_coef=0.5",
        "policy.parallel.tp=2",
    ],
    "gspo_across_context_ranks": [
        "grpo.objective=gspo",
        "grpo.clip_low=0.02",
        "grpo.clip_high=0.03",
        "policy.parallel.cp=2",
        *TWO_UPDATES,
    ],
    "epochs_with_a_schedule": [
        "grpo.update_epochs=2",
        "optimizer={lr: 0.004, schedule: cosine, warmup_steps: 1}",
    ],
    "cispo_without_truncated_responses": [
        "grpo={samples_per_prompt: 5, objective: cispo, mask_truncated: true, clip_high: 0.02}",
        "optimizer={betas: [0.5, 0.8], eps: 1.0e-3}",
        "rollout={max_new_tokens: 8, min_p: 0.05}",
        *TWO_UPDATES,
    ],
    "stale_with_importance_weights": [
        "rollout.max_staleness=1",
        "placement=separate",
        "grpo.importance_cap=1.2",
        *TWO_UPDATES,
    ],
}


@pytest.mark.parametrize(
    "recipe", cases(RECIPES, quick=RECIPES.keys() - {"dr_grpo", "rloo_with_entropy"})
)
@pytest.mark.slow
def test_a_recipe_matches_plain_pytorch(product, ragged, recipe):
    product.run(ragged, product.python_reward(SPREAD), *RECIPES[recipe], "log.gradients=true")
    assert assert_replays(product.out).first_gradient_error < 1e-4


def test_dapo_replaces_groups_with_equal_scores_and_penalizes_length(product, ragged):
    source = "def score(source, text, truth): return len(text) if truth % 2 else 1"
    rows = [{"prompt": f"What is {n}?", "answer": n} for n in range(40)]
    product.run(
        ragged,
        product.python_reward(source),
        f"data.train={product.write_rows('rows.jsonl', rows)}",
        "data.shuffle=false",
        "grpo={samples_per_prompt: 5, drop_equal_groups: true, refill_rounds: 9, clip_high: 0.28}",
        "grpo.overlong_buffer=8",
        "grpo.overlong_penalty=2",
    )
    assert_replays(product.out)
    samples = product.samples()
    assert {s["row"] for s in samples if not s["dropped"]} == set(range(1, 18, 2))
    assert {s["row"] for s in samples if s["dropped"]} == set(range(0, 18, 2))
    for sample in samples:
        score = len(sample["response"]) if sample["row"] % 2 else 1
        assert sample["reward"] == score - max(0, len(sample["response_ids"]) - 8) / 4
    metrics = product.metrics()
    assert [step["training/dropped_groups"] for step in metrics] == [3, 3, 3]


@pytest.mark.slow
def test_a_response_ends_with_the_token_that_completes_its_first_stop_string(product):
    def samples(name, *more):
        product.out = product.folder / name
        product.run("steps=1", "rollout.ignore_eos=true", *more)
        return product.samples()

    whole = samples("whole")
    tokenizer = Tokenizer.from_file(str(FIXTURES / "llama/tokenizer.json"))
    pairs = (tokenizer.decode(sample["response_ids"][3:5]) for sample in whole)
    stops = [*(text for text in pairs if text.isascii() and len(text) > 1), "e"]
    cut = samples("cut", f"rollout.stop={json.dumps(stops)}", "policy.parallel.dp=2")
    assert len(stops) > 2
    for before, after in zip(whole, cut, strict=True):
        ids = before["response_ids"]
        texts = [tokenizer.decode(ids[:n], skip_special_tokens=False) for n in range(17)]
        ends = [n for n, text in enumerate(texts) if any(stop in text for stop in stops)]
        assert after["response_ids"] == ids[: min(ends, default=16)]
        assert after["stop"] == ("string" if ends else "length")


def test_a_step_whose_groups_are_all_dropped_changes_nothing(product):
    product.run("reward=[{builtin: regex, pattern: ^}]", "grpo.drop_equal_groups=true", status=1)
    assert {s["weight_version"] for s in product.samples()} == {0}
    assert product.metrics()[-1]["actor/grad_norm"] is None


@pytest.mark.parametrize(
    ("overrides", "warnings"),
    [
        (["rollout.ignore_eos=true"], []),
        (["reward=[{builtin: exact}]"], ["Every response scores 0"]),
        (["rollout.max_new_tokens=2"], ["cut off at 2 tokens"]),
        (["rollout.top_k=1", "rollout.ignore_eos=true"], ["raise rollout.temperature, top_k"]),
        (
            [
                "rollout.max_staleness=1",
                "rollout.ignore_eos=true",
                "rollout.temperature=0.3",
                "placement=separate",
                "optimizer.lr=0.01",
            ],
            ["lower optimizer.lr"],
        ),
    ],
    ids=["healthy", "constant", "cut_off", "greedy", "drift"],
)
def test_a_run_that_learns_nothing_is_warned_of_once(product, overrides, warnings):
    source = "def score(source, text, truth): return int(truth) + sum(text.encode()) % 7"
    said = product.run(product.python_reward(source), "steps=7", *overrides).stdout
    lines = [line for line in said.splitlines() if line.startswith("warning: for 5 steps")]
    assert len(lines) == len(warnings), said
    assert all(warning in line for warning, line in zip(warnings, lines, strict=True))
