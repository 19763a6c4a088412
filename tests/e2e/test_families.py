"""Whole jobs with each family of models, replayed by transformers, and with routing replay."""

import json
import shutil

import pytest
import torch
from agent_jobs import AGENT, LENGTH_REWARD, start_server, write_multiply
from outcomes import outcome, undisturbed, weights
from product import DEVICES, FIXTURES, cases, fetch, full
from replay import assert_replays, load_model
from safetensors.torch import load_file

SPREAD = "def score(source, text, truth): return len(set(text)) / 4"
LAYOUTS = {
    "mistral": ["policy.parallel={cp: 2, zero: 1}"],
    "smollm3": ["policy.parallel.pp=2"],
    "phi3": ["policy.parallel={tp: 2, sp: true}", "data.max_prompt_tokens=200"],
    "olmo2": ["policy.parallel.tp=2", "rollout.parallel.tp=2"],
    "olmo3": ["policy.parallel={dp: 2, zero: 3}", "rollout.parallel.zero=3"],
    "gemma3": ["policy.parallel.tp=2", "policy.activation_checkpointing=true"],
    "glm4_moe": ["policy={parallel: {dp: 2, ep: 2, zero: 3}, offload: true, routing_replay: true}"],
    "qwen3_5_moe": ["policy.parallel.cp=2", "rollout.parallel.tp=2"],
}


def tensors_in(folder):
    return {k: v for path in folder.glob("*.safetensors") for k, v in load_file(path).items()}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("model", cases(list(LAYOUTS), ["gemma3", "glm4_moe", "qwen3_5_moe"]))
@pytest.mark.slow
def test_a_family_trains_as_in_transformers_and_its_export_loads_there(product, model, device):
    job = [f"model={FIXTURES / model}", f"device={device}", product.python_reward(SPREAD)]
    product.run(*job, *LAYOUTS[model], "steps=2", "log.gradients=true", "--share-gpus")
    result = assert_replays(product.out, steps=2)
    assert result.first_gradient_error < 1e-4
    trained = load_model(product.out / "model").state_dict()
    for name, truth in result.policy.state_dict().items():
        # The replay's optimizer decays Gemma's tower, which the job leaves alone.
        if "vision_tower" not in name and "projector" not in name:
            assert (trained[name] - truth).abs().mean() < 1e-5, name
    product.call("export", product.out, "--to", "again")
    assert weights(product.folder / "again") == weights(product.out / "model")


@pytest.mark.parametrize(
    ("model", "kept"),
    [("qwen3_5", "mtp."), full("gemma3", "vision_tower."), ("glm4_moe", "correction_bias")],
)
def test_an_export_keeps_the_bits_of_what_is_not_trained(product, model, kept):
    job = [f"model={FIXTURES / model}", product.python_reward(SPREAD), "precision=bf16"]
    product.run(*job, "steps=1", "optimizer.lr=0.1", "rollout.max_new_tokens=4")
    product.call("export", product.out, "--to", "small", "--dtype", "bf16")
    before = tensors_in(FIXTURES / model)
    for folder in (product.out / "model", product.folder / "small"):
        after = tensors_in(folder)
        assert after.keys() == before.keys()
        untrained = [name for name in before if kept in name]
        assert untrained
        for name in untrained:
            assert after[name].dtype == before[name].dtype
            assert torch.equal(after[name], before[name])
        load_model(folder)


@pytest.mark.parametrize("model", cases(["gemma3", "glm4_moe", "qwen3_5_moe"], ["qwen3_5_moe"]))
@pytest.mark.slow
def test_a_crash_changes_nothing_and_a_run_resumes(product, model):
    job = [f"model={FIXTURES / model}", product.python_reward(SPREAD), "rollout.max_new_tokens=6"]
    job += ["policy.parallel={dp: 2, zero: 3}", f"policy.routing_replay={'moe' in model}"]
    product.run(*job, "steps=2", "recovery.max_restarts=1", "--inject=crash:policy/1@2")
    assert product.only_error()["recovery"]["source"] == "the snapshot"
    product.run(*job, "--resume")
    assert outcome(product.out) == undisturbed(product, *job)
    assert {step.get("actor/routing_replayed") for step in product.metrics()} == {
        1 if "moe" in model else None
    }


@pytest.mark.slow
def test_a_job_with_long_sequences_has_longropes_long_factors_throughout(product):
    """All prompts are longer than the original context, so transformers chooses alike."""
    rows = product.write_rows("rows.jsonl", [{"prompt": f"{n} " * 160} for n in range(3)])
    job = [f"model={FIXTURES / 'phi3'}", f"data.train={rows}", product.python_reward(SPREAD)]
    said = product.run(*job, "steps=1", "rollout.max_new_tokens=4", "log.gradients=true")
    assert "all sequences get LongRoPE's long factors" in said.stdout + said.stderr
    assert min(len(sample["prompt_ids"]) for sample in product.samples()) > 300
    assert assert_replays(product.out, steps=1).first_gradient_error < 1e-4


@pytest.mark.parametrize(
    ("model", "keys"),
    [
        ("qwen3_5_moe", ["rollout.parallel.tp=2"]),
        full("gemma3", []),
        full("glm4_moe", []),
        full("phi3", []),
    ],
)
def test_serve_gives_the_greedy_response_of_transformers(product, model, keys):
    _, url = start_server(product, FIXTURES / model, *keys)
    greedy = json.loads((FIXTURES / model / "expected.json").read_text())["greedy"]
    body = {"prompt": greedy["prompt"], "max_tokens": 40, "temperature": 0, "n": 2}
    body |= {"return_token_ids": True, "ignore_eos": True}
    code, text = fetch(f"{url}/completions", method="POST", body=json.dumps(body))
    assert code == 200, text
    assert [c["token_ids"] for c in json.loads(text)["choices"]] == [greedy["response"]] * 2


@pytest.mark.slow
def test_routing_replay_takes_away_the_gap_that_other_experts_would_cause(product):
    """In bf16, the rollout and the policy round differently, and these scores are nearly tied."""
    folder = shutil.copytree(FIXTURES / "qwen3_moe", product.folder / "model")
    model = load_model(folder)
    for name, parameter in model.named_parameters():
        if name.endswith("mlp.gate.weight"):
            parameter.data = parameter.data[:1] + 0.002 * parameter.data
        if "experts.down_proj" in name:
            parameter.data *= 20
    model.save_pretrained(folder)
    job = [f"model={folder}", "precision=bf16", "steps=1", "data.prompts_per_step=16"]
    job += ["policy.parallel={dp: 2, tp: 2, ep: 4, sp: true}", product.python_reward(SPREAD)]
    gaps = {}
    for replay in (False, True):
        product.out = product.folder / str(replay)
        product.run(*job, f"policy.routing_replay={replay}")
        gaps[replay] = product.metrics()[0]["training/rollout_probs_diff_mean"]
    assert gaps[True] < gaps[False] / 2


@pytest.mark.parametrize(
    "settings",
    [
        ["episode={tools: [code.py:multiply]}"],
        full(["placement=separate", "rollout.max_staleness=1", "grpo.importance_cap=2"]),
    ],
    ids=["episodes", "asynchronous"],
)
def test_every_sequence_has_its_routing_replayed(product, settings):
    write_multiply(product, "pass")
    job = [f"model={FIXTURES / 'glm4_moe'}", "policy.routing_replay=true"]
    if "episode" in settings[0]:
        job.append(f"data.chat_template={AGENT / 'templates/qwen2.5.jinja'}")
        job.append(product.python_reward(LENGTH_REWARD))
    product.run(*job, *settings)
    assert [step["actor/routing_replayed"] for step in product.metrics()] == [1, 1, 1]
