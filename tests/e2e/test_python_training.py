"""Algorithms, objectives and advantages in Python, on the built-in models."""

import json
import shutil
import signal
import sys
import textwrap

import pytest
import torch
from outcomes import outcome, undisturbed
from product import DEVICES, FIXTURES, cases, labels, read_lines
from python_jobs import EXAMPLES, line_of, write_driver
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

WITH_TORCH = f"interpreter={sys.executable}"
GRPO = f"driver={EXAMPLES / 'grpo.py'}:main"
PPO = """
    import torch

    def loss(logprobs, old_logprobs, advantages):
        ratio = (logprobs - old_logprobs).exp()
        clipped = torch.maximum(-advantages * ratio, -advantages * ratio.clamp(0.8, 1.2))
        return torch.where(advantages < 0, torch.minimum(clipped, -3 * advantages), clipped)

    def gspo(logprobs, old_logprobs, advantages):
        ratio = (logprobs - old_logprobs).mean().exp().expand_as(logprobs)
        return torch.maximum(-advantages * ratio, -advantages * ratio.clamp(0.8, 1.2))

    def rloo(rewards):
        return [r - (sum(rewards) - r) / (len(rewards) - 1) for r in rewards]
"""


def gradient(folder, update):
    return load_file(folder / f"gradients/update-{update}/model.safetensors")


def assert_same_gradients(folder, other, updates):
    for update in range(1, updates + 1):
        found, expected = gradient(folder, update), gradient(other, update)
        assert found.keys() == expected.keys()
        largest = max(tensor.abs().max() for tensor in expected.values())
        assert largest > 1e-3
        assert max((found[name] - expected[name]).abs().max() for name in found) < 1e-4 * largest


def run_built_in(product, *settings):
    folder = product.folder / "built-in"
    product.call("run", product.job, *settings, "--out", folder)
    return folder


@pytest.mark.parametrize("device", DEVICES)
def test_grpo_in_python_gives_the_samples_and_gradients_of_the_recipe(product, ragged, device):
    job = [ragged, "steps=2", "log.gradients=true", f"device={device}"]
    recipe = run_built_in(product, *job)
    product.run(*job, GRPO, "policy.parallel.dp=2")
    assert_same_gradients(product.out, recipe, 2)
    for ours, theirs in zip(product.samples(), read_lines(recipe / "samples.jsonl"), strict=True):
        assert ours.items() <= theirs.items()
    for ours, theirs in zip(product.metrics(), read_lines(recipe / "metrics.jsonl"), strict=True):
        assert ours["perf/total_num_tokens"] == theirs["perf/total_num_tokens"]
        assert ours["reward"] == pytest.approx(theirs["critic/rewards/mean"])
    assert (product.out / "model/model.safetensors").exists()


COUNTING = f"""
    import sys
    sys.path.append({str(EXAMPLES)!r})
    import grpo

    def main(job):
        training, run = job.training, job.training.run

        def counted(step):
            def own(number):
                training.state["sum"] = training.state.get("sum", 0) + number
                return step(number) | training.state
            run(own, lambda number: training.state.update(after=number))

        training.run = counted
        grpo.main(job)
"""


@pytest.mark.parametrize(
    "drill",
    cases(["crash:policy/1@2", "crash:driver/0@3", "hang:reward/0@2"], ["crash:policy/1@2"]),
)
@pytest.mark.slow
def test_a_python_algorithm_recovers_bit_for_bit_with_its_state(product, drill):
    job = [
        write_driver(product, COUNTING),
        "policy.parallel={dp: 2, zero: 3}",
        "validation.every=1",
    ]
    job += [f"data.validation={EXAMPLES / '../data/addition.jsonl'}"]
    timeout = ["timeouts.progress=10s"] if "hang" in drill else []
    product.run(*job, *timeout, "recovery.max_restarts=1", "--inject", drill)
    assert product.only_error()["recovery"]["steps_lost"] == 0
    assert [(m["sum"], m.get("after")) for m in product.metrics()] == [(1, None), (3, 1), (6, 2)]
    assert outcome(product.out) == undisturbed(product, *job)


def test_a_state_that_would_not_come_back_as_it_is_is_refused(product):
    source = "def main(job): job.training.run(lambda n: job.training.state.update(seen={n: 1}))"
    said = product.run(write_driver(product, source), status=1).stderr
    assert "training.state['seen'] is stored as JSON, so its key 1 must be a str" in said


@pytest.mark.slow
def test_a_python_algorithm_saves_when_it_is_stopped_and_resumes(product):
    driver = write_driver(product, COUNTING)
    process = product.start_endless_run(driver)
    process.send_signal(signal.SIGTERM)
    product.finish(process, status=75)
    steps = len(product.metrics()) + 1
    product.run(f"steps={steps}", "--resume")
    assert product.metrics()[-1]["sum"] == steps * (steps + 1) // 2


@pytest.mark.parametrize("layout", cases(["dp: 1", "dp: 2, tp: 2, zero: 3"], ["dp: 1"]))
@pytest.mark.slow
def test_dpo_has_the_losses_and_gradients_of_trl(product, layout):
    trl = json.loads((FIXTURES / "dpo.json").read_text())
    rows = product.write_rows("rows.jsonl", trl["rows"])
    product.job = EXAMPLES / "dpo.yaml"
    product.run(
        WITH_TORCH,
        f"model={FIXTURES / 'qwen2'}",
        f"data={{train: {rows}, chat_template: none, prompts_per_step: 3}}",
        f"optimizer={{lr: {trl['lr']}, weight_decay: 0, grad_clip: 1.0e+9}}",
        f"policy.parallel={{{layout}}}",
        *["steps=3", "device=cpu", "precision=fp32", "log.gradients=true"],
    )
    for number, (ours, theirs) in enumerate(zip(product.metrics(), trl["steps"], strict=True), 1):
        assert ours["loss"] == pytest.approx(theirs["loss"], abs=1e-4)
        assert ours["margin"] == pytest.approx(theirs["margin"], abs=1e-4)
        found = gradient(product.out, number)
        largest = max(own["norm"] for own in theirs["gradients"].values())
        for name, own in theirs["gradients"].items():
            assert found[name].norm().item() == pytest.approx(own["norm"], abs=1e-4 * largest)
            assert found[name].flatten()[:4].tolist() == pytest.approx(
                own["first"], abs=1e-5 * largest
            )


@pytest.fixture
def teacher(product):
    """A model with the tokenizer of the job's, and other weights."""
    folder = shutil.copytree(FIXTURES / "llama", product.folder / "teacher")
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        model.model.norm.weight.mul_(-2)
    for old in folder.glob("model*.safetensors*"):
        old.unlink()
    model.save_pretrained(folder)
    return folder


@pytest.mark.parametrize("placement", cases(["colocated", "separate"], ["colocated"]))
def test_a_frozen_model_and_a_critic_answer_from_python(product, teacher, placement):
    source = """
        def main(job):
            training = job.training

            def step(number):
                sequence = rankherd.Sequence([5, 6, 7], [8, 9, 10], mask=[1, 0, 1])
                (logprobs,) = training.frozen("teacher").logprobs([sequence]).get()
                (values,) = training.critic.values([sequence]).get()
                sequence.weights, sequence.returns = 1, values + 1
                loss = training.critic.backward([sequence]).get().loss
                training.critic.update()
                return {"loss": loss} | {f"token {n}": own for n, own in enumerate(logprobs)}

            training.run(step)
    """
    frozen = f"frozen=[{{name: teacher, model: {teacher}, parallel: {{tp: 2}}}}]"
    job = [frozen, "policy.parallel.dp=2", f"placement={placement}", "algorithm=ppo", "steps=1"]
    product.run(write_driver(product, source), *job)
    logits = AutoModelForCausalLM.from_pretrained(teacher)(torch.arange(5, 11)[None]).logits[0]
    expected = [logits[2].log_softmax(0)[8].item(), 0, logits[4].log_softmax(0)[10].item()]
    (line,) = product.metrics()
    assert [line[f"token {n}"] for n in range(3)] == pytest.approx(expected, abs=1e-4)
    assert line["loss"] == pytest.approx(1)


def held_out_kl(product):
    return [line["validation/kl"] for line in product.metrics() if "validation/kl" in line]


@pytest.mark.slow
def test_distillation_lowers_the_kl_on_held_out_prompts(product, teacher):
    product.job = EXAMPLES / "distill.yaml"
    job = [f"model={FIXTURES / 'llama'}", f"frozen.0.model={teacher}", "optimizer.lr=0.01"]
    product.run(*job, "device=cpu", "rollout.max_new_tokens=4", "data.chat_template=none")
    before, after = held_out_kl(product)
    assert after < before / 2


@pytest.mark.full
def test_distillation_from_smollm2_360m_lowers_the_kl_on_held_out_prompts(product):
    del product.env["HF_HUB_OFFLINE"]
    product.call("run", EXAMPLES / "distill.yaml", "--out", product.out, patience=1800)
    before, after = held_out_kl(product)
    assert after < 0.8 * before


@pytest.mark.parametrize(
    ("override", "complaint"),
    [
        ("frozen=[{name: policy, model: a}]", "'policy', which is taken"),
        ("frozen=[{name: '..', model: a}]", "letters, digits"),
        (
            f"frozen=[{{name: t, model: {EXAMPLES / '../tiny-model'}}}]",
            "needs the policy's vocabulary",
        ),
    ],
)
def test_a_mistake_in_a_frozen_model_is_named(product, override, complaint):
    assert complaint in product.run(GRPO, override, status=2).stderr


RECIPES = {
    "ppo": (
        ["grpo.advantage=rloo"],
        [
            "grpo.objective=own.py:loss",
            "grpo.advantage=own.py:rloo",
            "policy.parallel={dp: 2, cp: 2}",
        ],
    ),
    "gspo": (
        ["grpo.objective=gspo", "grpo.loss=token-mean"],
        ["grpo.objective=own.py:gspo", "policy.parallel={tp: 2, pp: 2, zero: 1}"],
    ),
}


@pytest.mark.parametrize("recipe", cases(RECIPES, ["ppo"]))
@pytest.mark.slow
def test_an_objective_and_an_advantage_in_python_give_the_built_in_gradients(
    product, ragged, recipe
):
    product.write("own.py", textwrap.dedent(PPO))
    job = [ragged, "steps=1", "log.gradients=true", "grpo.update_epochs=3", "optimizer.lr=0.003"]
    job += ["grpo.entropy_coef=0.01", "grpo.importance_cap=0.5"]
    built_in, own = RECIPES[recipe]
    expected = run_built_in(product, *job, *built_in)
    product.run(*job, WITH_TORCH, *own)
    assert_same_gradients(product.out, expected, 3)
    ((ours,), (theirs,)) = product.metrics(), read_lines(expected / "metrics.jsonl")
    assert theirs["actor/pg_clipfrac"] > 0
    for name in ("actor/pg_loss", "actor/kl_loss", "actor/ppo_kl"):
        assert ours[name] == pytest.approx(theirs[name], abs=1e-5)


FAULTY = {
    "raises": ("objective", "logprobs", "return logprobs / {}['x']", "KeyError: 'x' (own.py:3)"),
    "shape": ("objective", "logprobs", "return logprobs.sum()", "and returned shape []"),
    "nan": ("objective", "logprobs", "return logprobs.log()", "gave a loss of nan for token 0"),
    "slope": ("objective", "logprobs", "return (logprobs * 0).sqrt()", "gave a gradient of nan"),
    "constant": ("objective", "logprobs", "return logprobs.detach()", "does not depend on"),
    "count": ("advantage", "rewards", "return [1]", "a finite number for each of the rewards"),
    "infinite": ("advantage", "rewards", "return rewards / 0", "a finite number for each"),
}


@pytest.mark.parametrize("fault", cases(FAULTY, ["raises", "nan", "count"]))
@pytest.mark.slow
def test_a_faulty_function_is_named_with_its_line(product, fault):
    key, parameter, body, complaint = FAULTY[fault]
    product.write("own.py", f"\ndef f({parameter}):\n    {body}\n")
    product.run(WITH_TORCH, f"grpo.{key}=own.py:f", status=1)
    summary = product.only_error()["summary"]
    assert f"grpo.{key}: " in summary and "f (own.py:2)" in summary and complaint in summary
    assert not (product.out / "model").exists()


def test_a_function_that_hangs_is_shown_with_its_stack(product):
    product.write("own.py", "import time\ndef f(rewards):\n    time.sleep(1000)\n")
    said = product.run("grpo.advantage=own.py:f", "timeouts.progress=5s", status=1).stderr
    error = product.only_error()
    assert (error["kind"], labels(error["culprits"])) == ("WORKER_HUNG", {"driver/0"})
    assert f'own.py", line {line_of(product, "sleep", "own.py")} in f' in said


@pytest.mark.parametrize(
    ("source", "override", "complaint"),
    [
        ("", "grpo.objective=gpso", "ppo or gspo or cispo, or FILE.py:FUNCTION"),
        ("def f(logprobs, values): pass", "steps=1", "takes 'values', and can get only logprobs,"),
        ("def f(logprobs, ref_logprobs): pass", "grpo.kl_coef=0", "kl_coef must be above 0"),
    ],
)
def test_an_objective_that_cannot_work_is_refused_at_the_start(
    product, source, override, complaint
):
    product.write("own.py", source)
    assert (
        complaint in product.run(WITH_TORCH, "grpo.objective=own.py:f", override, status=2).stderr
    )
