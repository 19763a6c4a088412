"""Jobs with a reward model, whose scores are held to transformers'."""

import json
import shutil

import pytest
import torch
from classifiers import save_classifier
from outcomes import outcome, undisturbed
from PIL import Image
from product import DEVICES, FIXTURES, TINY_JOB, cases, full, labels, read_lines
from safetensors.torch import load_file, save_file
from transformers import AutoModelForSequenceClassification, AutoTokenizer

ROWS = read_lines(TINY_JOB["data"]["train"])
ODD = "def score(completions, **rest): return [len(text) % 2 or None for text in completions]"
SHORT = ["steps=2", "rollout.max_new_tokens=6"]


@torch.no_grad()
def scores_of(folder, samples, prompt_of=lambda row: ROWS[row]["prompt"], system=()):
    model = AutoModelForSequenceClassification.from_pretrained(folder, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    scores = []
    for sample in samples:
        prompt, response = prompt_of(sample["row"]), sample["response"]
        if tokenizer.chat_template:
            turns = [
                {"role": "user", "content": prompt},
                {"role": "assistant", "content": response},
            ]
            inputs = tokenizer.apply_chat_template([*system, *turns], return_tensors="pt")
        else:
            inputs = tokenizer(prompt + response, return_tensors="pt")
        scores.append(model(inputs["input_ids"]).logits.item())
    assert len(set(scores)) > len(scores) / 2
    return torch.tensor(scores)


def rewards_of(samples):
    return torch.tensor([sample["reward"] for sample in samples])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("model", "layout", "settings"),
    [
        ("qwen2", "{dp: 2, tp: 2, pp: 2, zero: 3}", ["policy.parallel.dp=8"]),
        full("qwen3_moe", "{cp: 2, tp: 2, sp: true, ep: 4}", ["placement=separate"]),
    ],
    ids=["dense", "experts"],
)
def test_scores_are_those_of_transformers(product, device, model, layout, settings):
    """The policy has another tokenizer and template."""
    folder = save_classifier(product, model)
    reward = f"reward=[{{model: {folder}, parallel: {layout}, micro_batch_tokens: 64}}]"
    product.run(*SHORT, reward, f"device={device}", *settings, "--share-gpus")
    samples = product.samples()
    assert (rewards_of(samples) - scores_of(folder, samples)).abs().max() < 1e-4


@pytest.mark.parametrize("model", cases(["phi3", "gemma3", "smollm3"], ["phi3"]))
def test_a_family_scores_texts_on_both_sides_of_longropes_limit_as_in_transformers(product, model):
    folder = save_classifier(product, model)
    rows = [{"prompt": "1 " * count} for count in (3, 120, 125, 130, 135, 200)]
    data = f"data={{train: {product.write_rows('rows.jsonl', rows)}, prompts_per_step: 6}}"
    reward = f"reward=[{{model: {folder}, parallel: {{cp: 2}}}}]"
    product.run("steps=1", "rollout.max_new_tokens=6", data, reward, "placement=separate")
    samples = product.samples()
    truth = scores_of(folder, samples, lambda row: rows[row]["prompt"])
    assert (rewards_of(samples) - truth).abs().max() < 1e-4


@pytest.mark.slow
def test_models_and_functions_add_up_and_recover_bit_for_bit(product):
    """One model takes the end of its template for padding, and the other has no template."""
    padded = save_classifier(product, "qwen3", "padded", pad_token_id=2)
    (padded / "chat_template.jinja").write_text(
        "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"
    )
    assert AutoTokenizer.from_pretrained(padded).eos_token_id == 2
    plain = save_classifier(product, "qwen3", "plain")
    (plain / "chat_template.jinja").unlink()
    product.write("odd.py", ODD)
    terms = f"{{model: {padded}, weight: -2}}, {{python: 'odd.py:score'}}, "
    job = [*SHORT, f"reward=[{terms}{{model: {plain}, offload: true}}]", "policy.parallel.dp=2"]
    job += ["data.system_prompt=Be brief.", f"data.validation={TINY_JOB['data']['train']}"]
    product.run(*job, "recovery.max_restarts=1", "--inject=crash:reward_model_2/1@2")
    assert "reward_model_2/1" in labels(product.only_error()["culprits"])

    samples = product.samples()
    first = scores_of(padded, samples, system=[{"role": "system", "content": "Be brief."}])
    odd = torch.tensor([len(sample["response"]) % 2 for sample in samples])
    assert (rewards_of(samples) - (scores_of(plain, samples) + odd - 2 * first)).abs().max() < 1e-4
    mean = product.metrics()[0]["rewards/reward_model/mean"]
    assert mean == pytest.approx(first[: len(samples) // 2].mean().item(), abs=1e-4)
    assert outcome(product.out) == undisturbed(product, *job)


def test_a_reward_model_reads_a_truncated_prompt_as_the_policy_did(product):
    folder = save_classifier(product, "qwen3")
    (folder / "chat_template.jinja").unlink()
    rows = product.write_rows("long.jsonl", [{"prompt": "1 + " * 5000 + f"{i}"} for i in range(3)])
    data = f"data={{train: {rows}, prompts_per_step: 3, chat_template: none, overlong: truncate}}"
    job = [f"model={FIXTURES / 'qwen3'}", data, "data.max_prompt_tokens=12"]
    product.run(*SHORT, *job, f"reward=[{{model: {folder}}}]")
    samples, tokenizer = product.samples(), AutoTokenizer.from_pretrained(folder)
    read = {sample["row"]: tokenizer.decode(sample["prompt_ids"]) for sample in samples}
    assert (rewards_of(samples) - scores_of(folder, samples, read.get)).abs().max() < 1e-4


@pytest.mark.slow
def test_a_score_that_is_not_finite_names_its_rank_and_a_resume_drops_its_layout(product):
    folder = save_classifier(product, "qwen3")
    layout = ["policy.parallel.dp=2", "reward.0.parallel.tp=2"]
    product.run(f"reward=[{{model: {folder}}}]", *layout, "steps=1")
    tensors = load_file(folder / "model.safetensors")
    tensors["score.weight"][0, 0] = torch.nan
    save_file(tensors, folder / "model.safetensors")
    product.run("steps=2", "--resume", status=1)
    error = product.only_error()
    assert (error["kind"], labels(error["culprits"])) == ("NON_FINITE", {"reward_model/0"})


@pytest.mark.full
def test_a_reward_model_reads_a_prompt_without_its_images(product):
    folder = save_classifier(product, "qwen3")
    Image.new("RGB", (64, 64)).save(product.folder / "dark.png")
    rows = [{"prompt": "<image>What is it?", "images": ["dark.png"]}] * 3
    job = [f"model={FIXTURES / 'qwen3_vl'}", f"data.train={product.write_rows('seen.jsonl', rows)}"]
    product.run(*SHORT, *job, f"reward=[{{model: {folder}}}]", "algorithm=ppo")
    samples = product.samples()
    truth = scores_of(folder, samples, lambda _: "What is it?")
    assert (rewards_of(samples) - truth).abs().max() < 1e-4


def test_a_wrong_reward_model_is_refused_before_any_worker_starts(product):
    def refusal(folder, *settings, keys=""):
        result = product.run(f"reward=[{{model: {folder}, {keys}}}]", *settings, status=2)
        assert "loading the model" not in result.stdout
        return result.stderr

    assert "reward.0.model: " in (text := refusal(FIXTURES / "qwen2"))
    assert "must name a *ForSequenceClassification" in text
    assert "gives 3 labels" in refusal(save_classifier(product, "qwen2", "three", num_labels=3))
    assert "gives 2 labels" in refusal(save_classifier(product, "qwen2", "two", num_labels=2))
    folder = save_classifier(product, "qwen3")
    assert "exactly one of" in refusal(folder, keys="builtin: exact")
    wide = refusal(folder, "placement=separate", keys="parallel: {tp: 3}")
    assert "reward.0.parallel.tp is 3" in wide
    (folder / "chat_template.jinja").unlink()
    chats = product.write_rows("chats.jsonl", [{"prompt": [{"role": "user", "content": "a"}]}] * 3)
    assert "the reward model has no chat template" in refusal(folder, f"data.train={chats}")
    headless = shutil.copytree(FIXTURES / "qwen3", product.folder / "headless")
    shutil.copy(folder / "config.json", headless)
    assert "the weights lack score.weight" in refusal(headless)

    plan = product.call("plan", product.job, f"reward=[{{model: {folder}}}]", "--json")
    assert "reward_model" in json.loads(plan.stdout)["roles"]["reward_model"]["peak_bytes"]
