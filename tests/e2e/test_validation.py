"""Validation: its figures, and what a fault or a stop in the middle of it costs."""

import statistics

import pytest
import torch
from outcomes import outcome, undisturbed
from product import wait_for
from transformers import AutoModelForCausalLM, AutoTokenizer

ROWS = [{"prompt": f"Say {n}.", "data_source": ("even", "odd")[n % 2]} for n in range(5)]
REWARD = """
import os, signal, time
def score(data_source, solution_str, ground_truth, extra_info):
    if data_source == "odd" and os.path.exists(FOLDER + "/crash"):
        os.remove(FOLDER + "/crash")
        os.kill(os.getppid(), signal.SIGKILL)
    while data_source == "odd" and os.path.exists(FOLDER + "/hold"):
        open(FOLDER + "/held", "w").close()
        time.sleep(0.01)
    return {"score": sum(solution_str.encode()), "characters": len(solution_str)}
"""


@pytest.fixture
def job(product):
    data = product.write_rows("held_out.jsonl", ROWS)
    reward = product.python_reward(f"FOLDER = {str(product.folder)!r}{REWARD}")
    return [reward, f"data.validation={data}", "validation.every=2"]


@pytest.mark.slow
def test_greedy_validation_is_that_of_transformers_and_leaves_training_alone(product, job):
    said = product.run(*job, "policy.parallel.dp=2").stdout
    metrics = product.metrics()
    assert ["val-core/odd/reward/mean@1" in step for step in metrics] == [False, True, True]
    assert "validation after step 2:  even " in said

    tokenizer = AutoTokenizer.from_pretrained(product.out / "model")
    model = AutoModelForCausalLM.from_pretrained(product.out / "model", dtype=torch.float32)

    def response(row):
        prompt = tokenizer.apply_chat_template(
            [{"role": "user", "content": row["prompt"]}],
            add_generation_prompt=True,
            return_tensors="pt",
        )["input_ids"]
        tokens = model.generate(prompt, do_sample=False, max_new_tokens=16)[0, prompt.shape[1] :]
        return tokenizer.decode(tokens, skip_special_tokens=True)

    for source in ("even", "odd"):
        texts = [response(row) for row in ROWS if row["data_source"] == source]
        expected = statistics.mean(sum(text.encode()) for text in texts)
        assert metrics[-1][f"val-core/{source}/reward/mean@1"] == pytest.approx(expected)
        figure = metrics[-1][f"val-aux/{source}/score/characters/mean@1"]
        assert figure == pytest.approx(statistics.mean(map(len, texts)))
    assert outcome(product.out)[1:] == undisturbed(product, job[0], "policy.parallel.dp=2")[1:]


@pytest.mark.slow
def test_a_fault_in_sampled_validation_costs_no_step(product, job):
    job += ["validation={every: 2, samples: 3, temperature: 1}"]
    expected = undisturbed(product, *job)
    assert "val-core/even/reward/mean@3" in expected[0][1]
    product.write("crash", "")
    product.run(*job, "recovery.max_restarts=1", "checkpoint.every=0")
    error = product.only_error()
    assert (error["phase"], error["recovery"].get("steps_lost", 0)) == ("validate", 0)
    assert outcome(product.out) == expected


@pytest.mark.slow
def test_a_stop_does_not_wait_for_the_rest_of_a_validation_which_resuming_makes_up(product, job):
    job += ["validation={every: 2, samples: 128, temperature: 1}", "rollout.max_new_tokens=2"]
    hold = product.write("hold", "")
    run = product.start("run", product.job, *job, "--out", product.out)
    wait_for((product.folder / "held").exists)
    run.terminate()
    assert any("sav" in line for line in run.stdout)
    hold.unlink()
    assert "validation after" not in product.finish(run, status=75).stdout
    assert len(product.metrics()) == 2
    product.run(*job, "--resume")
    assert outcome(product.out) == undisturbed(product, *job)


def test_a_reward_that_fails_in_validation_has_one_budget_and_loses_no_training(product, job):
    source = """
def score(data_source, solution_str, ground_truth):
    assert data_source != "odd"
    return len(solution_str)
"""
    # Two prompts fill a batch, so that half of the first one fails, and 40% of all.
    job += ["validation={samples: 128, temperature: 1}", "rollout.max_new_tokens=2", "steps=2"]
    product.run(*job, product.python_reward(source, "max_failures: 0.3"), status=1)
    error = product.only_error()
    assert (error["kind"], error["step"], error["phase"]) == ("REWARD_FAILED", 2, "validate")
    assert len(product.metrics()) == 2

    said = product.run(*job, product.python_reward(source, "max_failures: 0.4"), "--resume").stdout
    assert "training for" not in said
    assert "odd no score (a reward failed on 100%)" in said
    _, last = product.metrics()
    assert [last[f"val-aux/{source}/failed/mean@128"] for source in ("even", "odd")] == [0, 1]
