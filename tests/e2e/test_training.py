"""Whole jobs on tiny models, held to plain PyTorch and transformers."""

import json
import os
import pty
import shutil
import statistics

import pytest
import torch
import yaml
from product import DEVICES, FIXTURES, ROOT, cases, read_lines
from replay import assert_replays
from transformers import AutoModelForCausalLM, AutoTokenizer

ARCHITECTURES = ["llama", "qwen2", "qwen3"]
LAYOUTS = {
    "dp2": ["policy.parallel.dp=2"],
    "separate": [
        "placement=separate",
        "policy.parallel.dp=2",
        "reference.parallel.dp=1",
        "rollout.parallel.dp=2",
    ],
    "small_batches": [
        "policy.micro_batch_tokens=70",
        "reference.micro_batch_tokens=1",
        "policy.activation_checkpointing=true",
        "rollout.memory_fraction=1e-9",
    ],
}


def rewards(folder):
    return [step["critic/rewards/mean"] for step in read_lines(folder / "metrics.jsonl")]


@pytest.mark.slow
def test_the_offline_example_learns_and_fills_its_run_folder(product):
    result = product.call("run", ROOT / "examples/offline.yaml")
    folder = product.folder / "runs/offline"
    assert statistics.mean(rewards(folder)[:5]) < 0.3
    assert statistics.mean(rewards(folder)[-5:]) > 0.8
    assert [step["step"] for step in read_lines(folder / "metrics.jsonl")] == list(range(1, 61))
    assert yaml.safe_load((folder / "job.yaml").read_text())["optimizer"]["weight_decay"] == 0.01
    assert json.loads((folder / "run.json").read_text()) == {"format": 1}
    assert read_lines(folder / "errors.jsonl") == []
    assert "step 60/60  reward " in result.stdout
    assert "\x1b" not in result.stdout
    assert product.processes() == []


@pytest.mark.parametrize("architecture", cases(ARCHITECTURES, quick=["qwen3"]))
def test_three_steps_and_the_final_model_match_plain_pytorch(product, architecture):
    product.run(f"model={FIXTURES / architecture}", "rollout.temperature=0.8")
    replayed = assert_replays(product.out).policy.state_dict()

    exported, info = AutoModelForCausalLM.from_pretrained(
        product.out / "model", output_loading_info=True
    )
    assert not any(info.values())
    original = AutoModelForCausalLM.from_pretrained(FIXTURES / architecture, dtype=torch.float32)

    def distance(model):
        return torch.stack([(p - replayed[k]).norm() for k, p in model.state_dict().items()]).norm()

    assert distance(exported) < 0.01 * distance(original)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_prompt_ids_and_texts_are_those_of_transformers(product, architecture):
    conversations = [
        [{"role": "user", "content": "  What is\n12 + é 😀?<|end|> "}],
        [{"role": "system", "content": "Be <b>brief</b>"}, {"role": "user", "content": "a\u2028b"}],
        [{"role": role, "content": "hi"} for role in ("user", "assistant", "user")],
    ]
    prompts = [conversations[0][0]["content"], *conversations[1:]]
    lines = [json.dumps({"prompt": prompt}, ensure_ascii=False) for prompt in prompts]
    data = product.write("rows.jsonl", "\n".join(lines))
    product.run(
        f"model={FIXTURES / architecture}",
        f"data.train={data}",
        "data.chat_template_kwargs.enable_thinking=false",
        "steps=1",
    )
    for folder in (FIXTURES / architecture, product.out / "model"):
        tokenizer = AutoTokenizer.from_pretrained(folder)
        for sample in product.samples():
            expected = tokenizer.apply_chat_template(
                conversations[sample["row"]], add_generation_prompt=True, enable_thinking=False
            )
            assert sample["prompt_ids"] == expected["input_ids"]
            text = tokenizer.decode(sample["response_ids"], skip_special_tokens=True)
            assert sample["response"] == text


def test_without_a_template_a_prompt_gets_the_tokenizers_own_special_tokens(product):
    product.run("data.chat_template=none", "data.shuffle=false", "steps=1")
    expected = AutoTokenizer.from_pretrained(FIXTURES / "llama")("What is 1 plus 1?")["input_ids"]
    assert product.samples()[0]["prompt_ids"] == expected
    assert expected.count(0) == 1


def test_the_layout_changes_neither_samples_nor_gradients(product):
    def outcome(name, overrides):
        product.out = product.folder / name
        product.run(*overrides)
        return (
            [sample["response_ids"] for sample in product.samples()],
            [step["actor/grad_norm"] for step in product.metrics()],
        )

    responses, norms = outcome("one", [])
    assert len({tuple(response) for response in responses}) > 40
    for name, overrides in LAYOUTS.items():
        assert outcome(name, overrides) == (responses, pytest.approx(norms, rel=1e-4)), name
    assert outcome("seed", ["seed=1"])[0] != responses


def test_more_ranks_than_samples(product):
    product.run(
        product.python_reward("def score(source, text, truth): return len(set(text))"),
        "data.prompts_per_step=1",
        "grpo.samples_per_prompt=2",
        "policy.parallel.dp=3",
    )
    assert_replays(product.out)


@pytest.mark.slow
def test_several_updates_a_step_use_the_log_probs_from_before_the_first(product):
    product.run("grpo.mini_batch_prompts=2", "optimizer.lr=0.01", "policy.parallel.dp=2")
    assert_replays(product.out)
    assert max(step["actor/pg_clipfrac"] for step in product.metrics()) > 0


@pytest.mark.slow
def test_without_a_kl_term_no_reference_is_started(product):
    product.run("grpo.kl_coef=0", "placement=separate")
    assert_replays(product.out)
    assert list(product.out.glob("logs/*/rollout-0.log"))
    assert not list(product.out.glob("logs/*/reference-0.log"))


@pytest.mark.slow
def test_the_stop_token_is_trained_unless_it_is_ignored(product, ragged):
    product.run(ragged)
    assert_replays(product.out)
    samples = product.samples()
    assert {sample["stop"] for sample in samples} == {"eos", "length"}
    assert all((2 <= s["response_ids"][-1] < 40) == (s["stop"] == "eos") for s in samples)

    shutil.rmtree(product.out / "checkpoints")
    product.run(ragged, "rollout.ignore_eos=true", "--resume")
    assert {len(s["response_ids"]) for s in product.samples()} == {16}


def test_python_rewards_are_weighted_and_unscored_samples_are_left_out(product):
    product.write("neighbour.py", "SCORES = [1, None, 0, float('nan'), {'score': 2, 'note': 'x'}]")
    product.write(
        "mine.py",
        """
import itertools, neighbour
scores = itertools.cycle(neighbour.SCORES)
def cycle(data_source, solution_str, ground_truth, extra_info=None):
    print("scoring", ground_truth)
    assert data_source == "sums" and extra_info.pop("twice") == 2 * ground_truth
    assert extra_info == {"num_turns": None, "rollout_reward_scores": {}}
    return next(scores)
""",
    )
    rows = [{"prompt": "p", "answer": n, "data_source": "sums", "twice": 2 * n} for n in range(3)]
    data = product.write_rows("rows.jsonl", rows)
    product.run(
        f"data.train={data}",
        "reward=[{python: 'mine.py:cycle', weight: 0.5}, {builtin: regex, pattern: ^, weight: 3}]",
    )
    assert_replays(product.out)
    samples = product.samples()
    assert [sample["reward"] for sample in samples[:5]] == [3.5, None, 3, None, 4]
    assert product.metrics()[0]["critic/rewards/unscored"] == 6
    assert "scoring 2" in next(product.out.glob("logs/*/reward-0.log")).read_text()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.slow
def test_bf16_learns_with_weights_sent_to_a_separate_rollout(product, device):
    overrides = [
        "precision=bf16",
        "placement=separate",
        "rollout.parallel.dp=2",
        f"device={device}",
    ]
    product.call(
        "run", ROOT / "examples/offline.yaml", *overrides, "--out", product.out, "--share-gpus"
    )
    assert statistics.mean(rewards(product.out)[-5:]) > 0.8


@pytest.mark.gpu
@pytest.mark.parametrize("layout", LAYOUTS)
def test_on_cuda_three_steps_match_plain_pytorch(product, layout):
    product.run("device=cuda", *LAYOUTS[layout], "--share-gpus")
    assert_replays(product.out)


@pytest.mark.slow
def test_a_terminal_gets_one_live_line(product):
    ours, theirs = pty.openpty()
    product.env["TERM"] = "xterm"
    job = [product.job, "epochs=1", "steps=null", "checkpoint.every=100"]
    product.finish(product.start("run", *job, stdout=theirs))
    shown = b""
    while not shown.endswith(b"model\r\n"):
        shown += os.read(ours, 65536)
    (live,) = [line for line in shown.decode().split("\n") if "tokens/s" in line]
    assert "step  1/27" in live
    assert "step 27/27" in live
