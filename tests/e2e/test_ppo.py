"""Jobs with `algorithm: ppo`, held to a replay in PyTorch and transformers."""

import json
import os
import shutil
import signal

import pytest
import torch
from classifiers import save_classifier
from outcomes import finished_steps, outcome, undisturbed, weights
from product import DEVICES, FIXTURES, cases, full, labels, wait_for
from replay import load_model
from replay_ppo import assert_ppo_replays

NO_SNAPSHOTS = "recovery.snapshots=false"
SPREAD = "def score(source, text, truth): return len(set(text)) / 4"
PPO = ["algorithm=ppo", "critic.lr=0.001", "rollout.max_new_tokens=6"]
TOKENS = torch.arange(10, 40)[None]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("model", "critic", "settings"),
    [
        (
            "qwen2",
            "qwen3",
            [
                "policy.parallel={dp: 4, cp: 2, zero: 1}",
                "critic.parallel={dp: 2, tp: 2, pp: 2, zero: 3}",
                "ppo={gamma: 0.9, lam: 0.8, value_clip: 0.01, kl_in_reward: true}",
                "grpo.mini_batch_prompts=2",
            ],
        ),
        full("qwen2", None, ["policy.parallel={dp: 2, tp: 2, pp: 2, zero: 2}"]),
        full(
            "qwen3",
            "qwen3_moe",
            [
                "placement=separate",
                "critic.parallel={cp: 2, tp: 2, sp: true, ep: 4}",
                "policy={offload: true, activation_checkpointing: true}",
                "grpo.loss=seq-mean-token-mean",
                "optimizer.schedule=linear",
            ],
        ),
    ],
    ids=["own_layout", "from_the_policy", "experts"],
)
@pytest.mark.slow
def test_both_models_train_as_in_pytorch(product, device, model, critic, settings):
    job = [*PPO, f"model={FIXTURES / model}", product.python_reward(SPREAD), *settings]
    if critic:
        job.append(f"critic.model={save_classifier(product, critic)}")
    product.run(*job, f"device={device}", "steps=2", "log.gradients=true", "--share-gpus")
    result = assert_ppo_replays(product.out, steps=2)
    assert result.first_gradient_error < 1e-4
    assert result.first_critic_gradient_error < 1e-4
    assert (product.metrics()[0]["critic/vf_clipfrac"] > 0) == (critic == "qwen3")
    exported = load_model(product.out / "critic")
    assert (exported(TOKENS).logits - result.critic(TOKENS).logits).abs().max() < 1e-3


@pytest.mark.parametrize(
    ("settings", "source"),
    [
        (["policy.parallel={dp: 2, zero: 1}"], "the snapshot"),
        full(
            [NO_SNAPSHOTS, "placement=separate", "critic.parallel={dp: 2, zero: 1}"],
            "the checkpoint",
        ),
        full([NO_SNAPSHOTS, "policy.parallel.tp=2", "checkpoint.every=0"], "the start"),
    ],
    ids=["snapshot", "checkpoint", "start"],
)
def test_a_killed_critic_rank_recovers_bit_for_bit(product, settings, source):
    job = [*PPO, product.python_reward(SPREAD), "checkpoint={every: 1, keep_every: 1}", *settings]
    product.run(*job, "steps=4", "recovery.max_restarts=1", "--inject=crash:critic/1@4")
    error = product.only_error()
    assert "critic/1" in labels(error["culprits"])
    assert error["recovery"]["source"] == source
    assert outcome(product.out) == undisturbed(product, *job, "steps=4")
    assert weights(product.out / "critic") == weights(product.folder / "undisturbed/critic")


@pytest.mark.slow
def test_a_failed_job_saves_both_models_and_resumes_on_another_layout(product):
    job = [*PPO, product.python_reward(SPREAD), "placement=separate", "checkpoint.keep=1"]
    product.run(*job, "critic.parallel.dp=2", "--inject=crash:critic/0@3", status=1)
    saved = {path.name for path in (product.out / "checkpoints/step-2").glob("*.safetensors")}
    assert saved == {f"{name}.safetensors" for name in ("rank-0", "critic-rank-0", "critic-rank-1")}
    other = product.run(*job, "--resume", f"critic.model={FIXTURES / 'llama'}", status=2)
    assert "critic.model was null" in other.stderr
    product.run(*job, "--resume", "critic.parallel={tp: 2}")
    assert_ppo_replays(product.out, steps=3)
    assert [path.name for path in (product.out / "checkpoints").iterdir()] == ["step-3"]


@pytest.mark.parametrize(
    ("drill", "kind"),
    cases(
        [
            ("non_finite", "NON_FINITE"),
            ("hang", "WORKER_HUNG"),
            ("skip_collective", "COLLECTIVE_MISMATCH"),
        ],
        quick=[("non_finite", "NON_FINITE")],
    ),
)
@pytest.mark.slow
def test_a_fault_of_the_critic_names_its_rank(product, drill, kind):
    job = [*PPO, "policy.parallel.dp=3", "timeouts.progress=5s"]
    product.run(*job, f"--inject={drill}:critic/1@1", status=1)
    error = product.only_error()
    assert (error["kind"], labels(error["culprits"])) == (kind, {"critic/1"})
    if drill == "non_finite":  # The policy has gone on learning, which must not be lost.
        assert (product.out / "checkpoints/step-3").exists()


@pytest.mark.full
def test_a_critic_that_is_killed_at_any_moment_of_an_asynchronous_job_recovers(product):
    job = [*PPO, "placement=separate", "rollout.max_staleness=2", "policy.lora.rank=4"]
    product.start_endless_run(*job, "recovery.max_restarts=1", "checkpoint.every=2")
    os.kill(product.pid_of("critic"), signal.SIGKILL)
    assert labels(product.await_error()["culprits"]) == {"critic/0"}
    reached = finished_steps(product)
    wait_for(lambda: finished_steps(product) > reached + 3)


@pytest.mark.full
def test_a_job_starts_from_a_checkpoint_without_a_critic_and_from_an_exported_critic(product):
    product.run("steps=1")
    first, product.out = product.out, product.folder / "second"
    product.run(*PPO, "steps=1", f"checkpoint.start_from={first}/checkpoints/step-1")
    assert not any(product.samples()[0]["values"])
    second, product.out = product.out, product.folder / "third"
    product.run(*PPO, product.python_reward(SPREAD), "steps=1", f"critic.model={second}/critic")
    assert all(product.samples()[0]["values"])
    assert_ppo_replays(product.out, steps=1)


@pytest.mark.slow
def test_the_plan_is_what_is_held_and_a_wrong_critic_is_refused(product):
    job = [*PPO, "precision=bf16", "steps=1"]
    product.run(*job)
    roles = json.loads(product.call("plan", product.job, *job, "--json").stdout)["roles"]
    assert list(roles) == ["policy", "critic", "reference", "rollout"]
    held = product.metrics()[0]["perf/memory_gb/held"] * 2**30
    assert roles["critic"]["held_bytes"] == pytest.approx(held, rel=0.01)
    shutil.rmtree(product.out)

    def refusal(*settings):
        result = product.run(*PPO, *settings, status=2)
        assert "loading the model" not in result.stdout
        return result.stderr

    other = shutil.copytree(FIXTURES / "qwen2", product.folder / "other")
    tokenizer = json.loads((other / "tokenizer.json").read_text())
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    (other / "tokenizer.json").write_text(json.dumps(tokenizer))
    assert "needs the policy's vocabulary" in refusal(f"critic.model={other}")
    assert "must read images as the policy" in refusal(f"critic.model={FIXTURES / 'qwen3_vl'}")
    assert "critic.model: there is no folder" in refusal(f"critic.model={product.folder}/none")
    assert "critic.parallel.tp is 3" in refusal("placement=separate", "critic.parallel.tp=3")
