"""The examples, built against an installation that has been moved, as jobs of a user's own."""

import os
import signal
from pathlib import Path

import psutil
import pytest
import torch
from product import BINARY, ROOT, Cluster, labels, wait_for
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

BUILD = BINARY.parents[1]
INSTALLED = Path(os.environ.get("RANKHERD_INSTALLED", BUILD / "installed")) / "bin/rankherd"
PROGRAMS = Path(os.environ.get("RANKHERD_EXAMPLES", BUILD / "examples"))
MODEL = ROOT / "examples/tiny-model"


def arguments(product, name, *more):
    job = ROOT / "examples" / name / "job.yaml"
    return [job, f"driver={PROGRAMS / name / name}", "device=cpu", *more, "--out", product.out]


def run(product, name, *more, status=0):
    process = product.start("run", *arguments(product, name, *more), program=INSTALLED)
    return product.finish(process, status)


def test_the_ring_passes_its_numbers_on_and_handles_each_failure(product):
    result = run(product, "ring")
    assert product.metrics() == [
        {"step": step, "sum": 6, "zero_at": step % 4} for step in range(1, 5)
    ]
    assert "step 3/4  sum 6.000  zero_at 3.000" in result.stdout
    assert product.errors() == []
    assert product.processes() == []


def test_a_hang_in_a_users_actor_is_named_like_one_of_ours(product):
    hang = ["arguments.stuck_rank=2", "timeouts.progress=3s", "recovery.max_restarts=0"]
    result = run(product, "ring", *hang, status=1)
    error = product.only_error()
    assert (error["kind"], error["step"], error["phase"]) == ("WORKER_HUNG", 1, "turn")
    assert labels(error["culprits"]) == {"ring/2"}
    assert "ring/0-1,3 wait for ring/2 in all_to_all" in error["evidence"]["waiting"][0]
    assert "RingActor::Turn" in str(error["evidence"]["stack"])
    assert "at fault: ring/2" in result.stderr


@pytest.mark.slow
def test_a_users_job_recovers_from_that_hang(product):
    run(product, "ring", "arguments.stuck_rank=1", "timeouts.progress=3s")
    error = product.only_error()
    assert labels(error["culprits"]) == {"ring/1"}
    assert error["recovery"]["source"] == "the driver's own state"
    assert [line["step"] for line in product.metrics()] == [1, 2, 3, 4]


def test_a_users_job_is_submitted_to_two_nodes_and_has_one_line_a_step_after_a_kill(product):
    cluster = Cluster(product, slots=2)
    submitted = product.call("submit", *arguments(product, "ring", "steps=1000000"))
    job = submitted.stdout.strip()
    wait_for(lambda: cluster.job(job)["step"] > 3)
    ranks = [actor for actor in cluster.job(job)["actors"] if actor["role"] == "ring"]
    assert sorted(actor["node"] for actor in ranks) == ["n0", "n0", "n1", "n1"]
    os.kill(product.pid_of("ring", 3), signal.SIGKILL)
    wait_for(lambda: '"source"' in (product.out / "errors.jsonl").read_text())
    assert product.pid_of("ring", 0) == ranks[0]["pid"]
    product.call("cancel", job)
    assert labels(product.only_error()["culprits"]) == {"ring/3"}
    steps = [line["step"] for line in product.metrics()]
    assert steps == list(range(1, len(steps) + 1))


@pytest.mark.slow
def test_a_missing_program_is_refused_before_anything_starts(product):
    result = run(product, "ring", "workers.0.program=./absent", status=2)
    assert f"workers.0.program: there is no program {product.folder}/absent" in result.stderr
    assert not product.out.exists()


def test_a_program_that_knows_nothing_of_rankherd_is_named(product):
    run(product, "ring", "driver=/bin/false", "recovery.max_restarts=0", status=1)
    assert labels(product.only_error()["culprits"]) == {"driver/0"}


def test_plan_lists_a_users_workers(product):
    result = product.call("plan", ROOT / "examples/ring/job.yaml", "--json")
    assert result.stdout == '{"slots":4,"workers":{"ring":{"slots":4}}}\n'


@pytest.mark.slow
def test_rejection_sampling_learns_the_task(product):
    run(product, "rejection_sampling")
    metrics = product.metrics()
    assert metrics[0]["reward"] < 0.1 and metrics[-1]["reward"] > 0.5
    assert metrics[-1]["validation/reward"] >= 0.9


def test_rejection_samplings_gradient_is_that_of_transformers_cross_entropy(product):
    logged = ["steps=1", "log={samples: true, gradients: true}", "rollout.max_new_tokens=3"]
    layout = "policy.parallel={dp: 2, tp: 2}"
    run(product, "rejection_sampling", *logged, "arguments.min_reward=0", layout)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    samples = product.samples()
    tokens = sum(len(sample["response_ids"]) for sample in samples)
    loss = 0
    for sample in samples:
        prompt, response = sample["prompt_ids"], sample["response_ids"]
        targets = torch.tensor([[-100] * len(prompt) + response])
        loss += model(torch.tensor([prompt + response]), labels=targets).loss * len(response)
    (loss / tokens).backward()
    assert product.metrics()[0]["cross_entropy"] == pytest.approx(loss.item() / tokens, rel=1e-5)
    found = load_file(product.out / "gradients/update-1/model.safetensors")
    for name, parameter in model.named_parameters():
        assert (found[name] - parameter.grad).norm() <= 1e-4 * parameter.grad.norm(), name


@pytest.mark.slow
def test_a_users_algorithm_recovers_and_resumes_to_the_bits_of_an_undisturbed_run(product):
    same = ["arguments.min_reward=0", "policy.parallel.dp=2"]
    run(product, "rejection_sampling", *same, "steps=6")
    undisturbed = (product.out / "model/model.safetensors").read_bytes()
    product.out = product.folder / "disturbed"
    run(product, "rejection_sampling", *same, "steps=4", "--inject", "crash:policy/1@3")
    assert labels(product.only_error()["culprits"]) == {"policy/1", "rollout/1"}
    run(product, "rejection_sampling", *same, "steps=6", "--resume")
    assert (product.out / "model/model.safetensors").read_bytes() == undisturbed
    assert [line["step"] for line in product.metrics()] == [1, 2, 3, 4, 5, 6]


def test_a_users_algorithm_uses_the_installed_helper_and_saves_on_sigterm(product):
    command = arguments(product, "rejection_sampling", "steps=1000000")
    process = product.start("run", *command, program=INSTALLED)
    assert any(line.startswith("step") for line in process.stdout)
    commands = [child.cmdline() for child in psutil.Process(process.pid).children(recursive=True)]
    (helper,) = [command[-1] for command in commands if command[-1].endswith("helper.py")]
    assert Path(helper).resolve().is_relative_to(INSTALLED.parents[1].resolve())
    process.send_signal(signal.SIGTERM)
    product.finish(process, 75)
    assert (product.out / f"checkpoints/step-{product.metrics()[-1]['step']}").is_dir()


def test_a_drivers_own_refusal_is_invalid_input(product):
    result = run(product, "rejection_sampling", "arguments.kep=1", status=2)
    assert "arguments has candidates, keep and min_reward, and no kep" in result.stderr
