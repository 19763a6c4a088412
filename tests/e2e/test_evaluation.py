"""`rankherd eval`, validation's measures and records, and the samples that a job keeps."""

import itertools
import json
import os
import signal
import statistics
from collections import Counter

import pytest
import torch
from product import FIXTURES, REAL_MODEL, ROOT, read_lines, wait_for
from python_jobs import write_driver
from replay import load_model
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

JUDGE = """
import os
def score(solution_str):
    pred = len(solution_str) % 3
    why = "<b>key</b>\\x1b[2J " + os.environ["JUDGE_API_KEY"]
    return {"score": pred == 0, "pred": pred, "why": why}
"""


def write_sources(product):
    rows = [{"prompt": f"Row {n}?", "answer": n, "data_source": "ab"[n % 2]} for n in range(12)]
    (product.folder / "held").mkdir()
    product.write_rows("held/test.jsonl", rows)
    return "data.validation=held"


def assert_greedy(model, lines, count):
    for line in lines:
        prompt = torch.tensor([line["prompt_ids"]])
        expected = model.generate(prompt, do_sample=False, max_new_tokens=count)
        assert line["response_ids"] == expected[0, prompt.shape[1] :].tolist()


def test_eval_reports_the_unbiased_pass_at_k_and_the_vote_and_trains_nothing(product):
    product.env["JUDGE_API_KEY"] = "sk-0123456789abcdef"
    settings = [write_sources(product), "validation={samples: 6, temperature: 1}", "log={}"]
    settings += [product.python_reward(JUDGE, "name: judge"), "data.train=null"]
    printed = product.call("eval", product.job, *settings, "--out", product.out).stdout
    (metrics,) = product.metrics()
    lines = read_lines(product.out / "validation.jsonl")
    assert metrics["step"] == 0 and len(lines) == 72
    assert not {"model", "checkpoints", "samples.jsonl"} & set(os.listdir(product.out))
    for source in "ab":
        groups = [list(g) for _, g in itertools.groupby(lines, lambda line: line["row"])]
        groups = [group for group in groups if group[0]["source"] == source]

        def passes(group, k):
            draws = itertools.combinations(group, k)
            return statistics.mean(any(line["reward"] for line in draw) for draw in draws)

        def vote(group):
            counts = Counter(line["notes"]["judge/pred"] for line in group)
            return statistics.mean(p == "0" for p in counts if counts[p] == max(counts.values()))

        expected = {f"pass@{k}": [passes(group, k) for group in groups] for k in (1, 2, 4, 6)}
        expected |= {"maj@6": list(map(vote, groups)), "reward/mean@6": expected["pass@1"]}
        for name, values in expected.items():
            mean = statistics.mean(values)
            assert metrics[f"val-core/{source}/{name}"] == pytest.approx(mean)
            assert f"{name:16} {mean:.3f}" in printed
        reach = 1.959964 * statistics.stdev(expected["pass@1"]) / 6**0.5
        high = statistics.mean(expected["pass@1"]) + reach
        assert metrics[f"val-interval/{source}/pass@1/high"] == pytest.approx(high)

    first = lines[0]
    assert "Row 0?" in first["prompt"] and first["answer"] == "0" and "response_ids" not in first
    assert first["rewards"]["judge"] == first["reward"]
    assert first["notes"]["judge/why"].endswith("[secret JUDGE_API_KEY]")
    shown = product.call("samples", product.out, "--worst", "--source=b", "--limit=2").stdout
    assert shown.count("source b  reward 0 ") == 2 and "<b>key</b>\\x1b[2J" in shown
    assert "results of `rankherd eval`" in product.run("--resume", status=2).stderr
    assert "data.validation, which is not set" in product.call("eval", product.job, status=2).stderr


@pytest.mark.slow
def test_eval_of_a_checkpoint_with_adapters_is_greedy_as_transformers_is(product):
    settings = ["policy.lora={}", "optimizer.lr=0.05", write_sources(product)]
    product.run(*settings, "reward=[{builtin: regex, pattern: '^.?[a-m]'}]")
    checkpoint = product.out / "checkpoints/step-3"
    model = load_model(product.out / "model")
    os.rename(product.out / "model", product.folder / "exported")
    out = product.folder / "scores"
    product.call(
        "eval", product.job, *settings, f"model={checkpoint}", "--out", out, "policy.parallel.tp=2"
    )
    lines = read_lines(out / "validation.jsonl")
    assert len(lines) == 12
    assert_greedy(model, lines, 16)
    with pytest.raises(AssertionError):
        assert_greedy(load_model(FIXTURES / "llama"), lines, 16)
    # Wilson's interval for n of 6, from Newcombe's formula.
    (metrics,) = read_lines(out / "metrics.jsonl")
    right, z = sum(line["reward"] for line in lines[::2]), 1.959964
    low = (2 * right + z**2 - z * (z**2 + 4 * right * (1 - right / 6)) ** 0.5) / (2 * (6 + z**2))
    assert metrics["val-interval/a/pass@1/low"] == pytest.approx(low, abs=1e-6)


@pytest.mark.full
@pytest.mark.skipif("RANKHERD_GSM8K" not in os.environ, reason="needs RANKHERD_GSM8K")
def test_greedy_responses_to_gsm8k_are_those_of_transformers(product):
    """RANKHERD_GSM8K names openai/grade-school-math's train.jsonl, beside which is test.jsonl."""
    del product.env["HF_HUB_OFFLINE"]
    rows = read_lines(os.path.join(os.path.dirname(os.environ["RANKHERD_GSM8K"]), "test.jsonl"))[
        :50
    ]
    data = f"data.validation={product.write_rows('test.jsonl', rows)}"
    product.call(
        "eval",
        ROOT / "examples/gsm8k.yaml",
        data,
        "rollout.max_new_tokens=128",
        "--out",
        product.out,
        patience=1800,
    )
    lines = read_lines(product.out / "validation.jsonl")
    # AutoTokenizer replaces the pre-tokenizer of tokenizer.json, which changes one of the prompts.
    tokenizer = PreTrainedTokenizerFast.from_pretrained(REAL_MODEL, padding_side="left")
    chats = [[{"role": "user", "content": row["question"]}] for row in rows]
    inputs = tokenizer.apply_chat_template(
        chats, add_generation_prompt=True, padding=True, return_tensors="pt"
    )
    model = AutoModelForCausalLM.from_pretrained(REAL_MODEL, dtype=torch.float32)
    found = model.generate(**inputs, do_sample=False, max_new_tokens=128)[
        :, inputs["input_ids"].shape[1] :
    ]
    assert [line["response"] for line in lines] == tokenizer.batch_decode(
        found, skip_special_tokens=True
    )


@pytest.mark.slow
def test_validations_survive_a_fault_once_each_and_the_best_checkpoints_stay(product):
    reward = """
import os, time
def score(completions, data_source, **_):
    if data_source[0] == "train":
        return [len(text) for text in completions]
    with open("calls", "a") as calls:
        calls.write(".")
    if os.path.getsize("calls") == 1 or os.path.getsize("calls") == 18:
        open("waiting", "w").close()
        time.sleep(1000)
    step = len(open("out/metrics.jsonl").readlines())
    return [float(open("next").read().split()[step])] * len(completions)
""".replace('"calls"', repr(str(product.folder / "calls")))
    for name in ("waiting", "next", "out/metrics.jsonl"):
        reward = reward.replace(f'"{name}"', repr(str(product.folder / name)))
    product.write("next", "9 1 5 2 5 7 0")
    train = [{"prompt": f"{n}?", "data_source": "train"} for n in range(6)]
    held_out = [{"prompt": f"{n}!", "data_source": "held"} for n in range(3)]
    settings = [f"data.train={product.write_rows('a.jsonl', train)}", "steps=6", "log={}"]
    settings += [f"data.validation={product.write_rows('b.jsonl', held_out * 2)}"]
    # A batch then has 2 prompts, so the second fault strikes after some lines have been written.
    settings += ["validation={before_training: true, every: 1, samples: 128, temperature: 1}"]
    settings += ["checkpoint={keep: 1, keep_best: 2}", "recovery.max_restarts=3"]
    run = product.start(
        "run",
        product.job,
        *settings,
        "rollout.max_new_tokens=3",
        product.python_reward(reward),
        "--out",
        product.out,
    )
    product.env["RANKHERD_CONTROLLER"] = run.stdout.readline().split()[3].rstrip(",")
    for _ in range(2):
        wait_for((product.folder / "waiting").exists)
        (product.folder / "waiting").unlink()
        os.kill(product.pid_of("driver"), signal.SIGKILL)
    printed = product.finish(run).stdout
    assert [m["val-core/held/reward/mean@128"] for m in product.metrics()] == [9, 1, 5, 2, 5, 7, 0]
    lines = read_lines(product.out / "validation.jsonl")
    assert [(line["step"], line["row"], line["sample"]) for line in lines] == list(
        itertools.product(range(7), range(6), range(128))
    )
    assert sorted(os.listdir(product.out / "checkpoints")) == ["step-2", "step-5", "step-6"]
    assert f"{product.out}/checkpoints/step-5, with a validation reward of 7" in printed
    # A step that is validated in another way is not measured against the earlier ones.
    product.write("next", "0 " * 9)
    product.run("--resume", "steps=8", "validation.top_p=0.5", "checkpoint.keep_best=1")
    assert sorted(os.listdir(product.out / "checkpoints")) == [f"step-{n}" for n in (2, 5, 7, 8)]


@pytest.mark.slow
def test_a_few_readable_samples_are_kept_by_default(product):
    printed = product.run("log={}", "grpo.kl_coef=0").stdout
    line = next(line for line in printed.splitlines() if line.startswith("step 3/3"))
    assert line.split()[2:12:2] == ["reward", "length", "cut", "entropy", "grad"]
    few = product.samples()
    product.out = product.folder / "all"
    product.run("grpo.kl_coef=0")
    assert [sample["step"] for sample in few] == [1] * 4 + [2] * 4 + [3] * 4
    for best, worst in zip(few[::2], few[1::2], strict=True):
        group = [
            s for s in product.samples() if (s["step"], s["row"]) == (best["step"], best["row"])
        ]
        assert any(best.items() <= sample.items() for sample in group) and "prompt_ids" not in best
        rewards = [sample["reward"] for sample in group]
        assert (best["reward"], worst["reward"]) == (max(rewards), min(rewards))

    def shown(*flags):
        output = product.call("samples", product.out, "--json", *flags).stdout
        return [(s["step"], s["reward"]) for s in map(json.loads, output.splitlines())]

    second = [(2, s["reward"]) for s in product.samples() if s["step"] == 2]
    assert shown("--step=2", "--best") == sorted(second, reverse=True)
    assert {step for step, _ in shown()} == {3}
    assert (
        "the last step there is 3"
        in product.call("samples", product.out, "--step=9", status=1).stderr
    )
    assert "not a run folder" in product.call("samples", product.folder / "absent", status=2).stderr


@pytest.mark.cpu_flavour
@pytest.mark.slow
def test_a_driver_in_python_keeps_the_same_fields(product):
    source = """
    def main(job):
        training = job.training

        def score(prompts):
            training.rewards.score(prompts, training.rollout.generate(prompts).get()).get()

        data = training.data
        training.run(lambda _: score(data.draw()), lambda _: score(data.validation()))
    """
    settings = [write_sources(product), "log={}", "steps=1", "validation.before_training=true"]
    product.run(*settings)
    built_in = {(s["row"], s["sample"]): s for s in product.samples()}
    product.out = product.folder / "own"
    product.run(*settings, write_driver(product, source))
    assert len(product.samples()) == 4
    for own in product.samples():
        alike = next(s for (row, _), s in built_in.items() if row == own["row"])
        assert [own[key] for key in ("prompt", "answer")] == [alike["prompt"], alike["answer"]]
        assert alike.keys() - own.keys() == {"advantage", "dropped"}
    steps = [line["step"] for line in read_lines(product.out / "validation.jsonl")]
    assert steps == [0] * 60 + [1] * 60
