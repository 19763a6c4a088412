"""Jobs that train LoRA adapters, held to PEFT."""

import json
import os
import shutil
import signal

import pytest
import torch
from outcomes import outcome, undisturbed, weights
from product import DEVICES, FIXTURES, full, wait_for
from replay import assert_replays, load_model
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

peft = pytest.importorskip("peft", reason="needs PEFT")

SPREAD = "def score(source, text, truth): return len(set(text)) / 4"
DENSE = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
LORA = ["policy.lora={rank: 4}", "optimizer.lr=0.01"]
TOKENS = torch.arange(10, 40)[None]


def saved_by_peft(product, model, **settings):
    """Both factors are random, so that both have a gradient in the first update."""
    torch.manual_seed(0)
    config = peft.LoraConfig(r=4, lora_alpha=6, task_type="CAUSAL_LM", **settings)
    adapted = peft.get_peft_model(load_model(FIXTURES / model), config)
    for name, parameter in adapted.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(parameter, std=0.05)
    adapted.save_pretrained(product.folder / "start")
    return product.folder / "start"


@torch.no_grad()
def assert_adapter_and_model_agree(run, model):
    """Returns the logits, which must differ from those of the base."""
    base = load_model(FIXTURES / model)
    before = base(TOKENS).logits
    adapted = peft.PeftModel.from_pretrained(base, run / "adapter")
    saved = load_file(run / "adapter/adapter_model.safetensors")
    assert peft.get_peft_model_state_dict(adapted).keys() == saved.keys()
    logits = adapted(TOKENS).logits
    assert (load_model(run / "model")(TOKENS).logits - logits).abs().max() < 1e-4
    assert (before - logits).abs().max() > 1e-2
    return logits


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("model", "targets", "settings"),
    [
        (
            "qwen2",
            {"target_modules": DENSE},
            ["policy.parallel={dp: 2, tp: 2, pp: 2, zero: 3}", "rollout.parallel={tp: 4, zero: 3}"],
        ),
        (
            "qwen3_moe",
            {
                "target_modules": r".*self_attn\.[kv]_proj",
                "target_parameters": ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"],
            },
            ["policy.parallel={dp: 2, tp: 2, sp: true, ep: 4, zero: 1}"],
        ),
        full(
            "llama",
            {"target_modules": ["q_proj", "v_proj", "up_proj"], "use_rslora": True},
            [
                "policy={parallel: {cp: 2, zero: 2}, offload: true}",
                "policy.activation_checkpointing=true",
                "placement=separate",
            ],
        ),
        (
            "phi3",
            {"target_modules": "all-linear"},
            ["policy.parallel={tp: 4, zero: 1}", "data.max_prompt_tokens=200"],
        ),
        full(
            "qwen3_5_moe",
            {"target_modules": r".*(linear_attn.*_proj.*|shared_expert(_gate|.*_proj)|q_proj)"},
            ["policy.parallel={cp: 2, tp: 2}"],
        ),
    ],
    ids=["dense", "experts", "some_targets", "fused", "linear_attention"],
)
@pytest.mark.slow
def test_an_adapter_of_pefts_trains_as_in_peft(product, device, model, targets, settings):
    start = saved_by_peft(product, model, **targets)
    job = [f"model={start}", f"device={device}", product.python_reward(SPREAD), *settings]
    product.run(*job, "steps=2", "rollout.max_new_tokens=6", "log.gradients=true", "--share-gpus")
    result = assert_replays(product.out, steps=2)
    assert result.first_gradient_error < 1e-4
    logits = assert_adapter_and_model_agree(product.out, model)
    assert (result.policy(TOKENS).logits - logits).abs().max() < 1e-3


def test_an_adapter_for_qwen35_without_its_tower_fits_the_whole_model(product):
    text_model = AutoModelForCausalLM.from_pretrained(FIXTURES / "qwen3_5").float()
    text_model.lm_head.weight = text_model.model.embed_tokens.weight
    config = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
    adapted = peft.get_peft_model(text_model, config)
    adapted.save_pretrained(product.folder / "start")
    job = [f"model={product.folder / 'start'}", "optimizer.lr=0", "rollout.max_new_tokens=2"]
    product.run(*job, "steps=1")
    merged = load_model(product.out / "model")
    assert (merged(TOKENS).logits - adapted(TOKENS).logits).abs().max() < 1e-3


@pytest.mark.parametrize(
    "model",
    [
        "qwen3_vl_moe",
        *map(full, ["qwen2_5_vl", "qwen3_moe", "mistral", "smollm3", "olmo2", "olmo3", "gemma3"]),
        *map(full, ["glm4_moe", "qwen3_5", "qwen3_5_moe"]),
    ],
)
@pytest.mark.slow
def test_new_adapters_start_as_the_model_and_do_not_depend_on_the_layout(product, model):
    job = [f"model={FIXTURES / model}", *LORA, product.python_reward(SPREAD), "steps=1"]
    job += ["rollout.max_new_tokens=4", "log.gradients=true"]
    product.run(*job)
    alone, product.out = product.out, product.folder / "sharded"
    product.run(*job, "policy.parallel={dp: 2, tp: 2, zero: 3}")
    assert product.metrics()[0]["actor/kl_loss"] < 1e-9
    truth, found = (
        load_file(run / "gradients/update-1/adapter_model.safetensors")
        for run in (alone, product.out)
    )
    for name, gradient in truth.items():
        assert gradient.any() == ("lora_B" in name)
        assert (found[name] - gradient).norm() <= 1e-4 * gradient.norm(), name
    assert_adapter_and_model_agree(product.out, model)


@pytest.mark.slow
def test_it_recovers_resumes_and_exports_from_checkpoints_without_frozen_weights(product):
    base = shutil.copytree(FIXTURES / "llama", product.folder / "base")
    job = [f"model={base}", *LORA, product.python_reward(SPREAD), "policy.parallel.dp=2"]
    product.run(*job, "recovery.max_restarts=1", "--inject=crash:policy/1@2")
    assert product.only_error()["recovery"]["source"] == "the snapshot"
    other = product.run(*job, "steps=4", "--resume", "policy.lora.rank=8", status=2)
    assert "policy.lora was rank 4" in other.stderr
    product.run(*job, "steps=4", "--resume")
    assert outcome(product.out) == undisturbed(product, *job, "steps=4")
    saved = load_file(product.out / "checkpoints/step-4/rank-0.safetensors")
    assert all(".lora_" in name for name in saved)

    def export(name, *flags, status=0):
        return product.call("export", product.out, "--to", name, *flags, status=status)

    moved = base.rename(product.folder / "moved")
    export("alone", "--adapter")
    for name in ("adapter_model.safetensors", "adapter_config.json"):
        found, truth = product.folder / "alone" / name, product.out / "adapter" / name
        assert found.read_bytes() == truth.read_bytes()
    assert "pass that model as --base" in export("merged", status=2).stderr
    assert "has other weights" in export("merged", "--base", product.out / "model", status=2).stderr
    export("merged", "--base", moved)
    assert weights(product.folder / "merged") == weights(product.out / "model")

    export("small", "--base", moved, "--dtype=bf16")
    rounded = load_file(product.folder / "small/model.safetensors")
    for name, tensor in load_file(product.out / "model/model.safetensors").items():
        assert rounded[name].dtype == torch.bfloat16 and rounded[name].equal(tensor.bfloat16())
    assert json.loads((product.folder / "small/config.json").read_text())["dtype"] == "bfloat16"


def test_no_reference_is_loaded_and_the_plan_is_what_is_held(product):
    job = [*LORA, "precision=bf16", "steps=1"]
    product.run(*job)
    roles = json.loads(product.call("plan", product.job, *job, "--json").stdout)["roles"]
    assert list(roles) == ["policy", "rollout"]
    held = product.metrics()[0]["perf/memory_gb/held"] * 2**30
    assert roles["policy"]["held_bytes"] == pytest.approx(held, rel=0.01)


def test_a_wrong_adapter_is_refused_before_any_worker_starts(product):
    def refusal(*settings):
        result = product.run(*settings, status=2)
        assert "loading the model" not in result.stdout
        return result.stderr

    assert "the model's layers have down_proj" in refusal("policy.lora.targets=[qkv_proj]")
    start = saved_by_peft(product, "qwen2", target_modules=DENSE)
    assert "was trained on" in refusal(f"policy.lora.adapter={start}")
    assert "leave the key out" in refusal(f"model={start}", "policy.lora.rank=8")
    path = start / "adapter_config.json"
    config = json.loads(path.read_text())
    path.write_text(json.dumps(config | {"base_model_name_or_path": str(FIXTURES / "wide")}))
    assert "the adapter does not fit the model" in refusal(f"model={start}")
    path.write_text(json.dumps(config | {"use_dora": True}))
    assert "use_dora is set" in refusal(f"model={start}")
    path.write_text(json.dumps(config | {"init_lora_weights": "pissa"}))
    assert "needs a changed base" in refusal(f"model={start}")


def test_a_job_from_an_adapter_takes_its_template_checks_its_base_and_keeps_a_copy(product):
    template = product.write("own.jinja", "Q: {{ messages[0].content }} A:")
    product.run(*LORA, f"data.chat_template={template}", product.python_reward(SPREAD), "steps=1")
    first, prompt = product.out, product.samples()[0]["prompt_ids"]
    product.out = product.folder / "second"
    other = [f"model={first}/model", f"policy.lora.adapter={first}/adapter"]
    assert "was trained on other weights" in product.run(*other, status=2).stderr

    product.start_endless_run(f"model={first}/adapter", "recovery.max_restarts=1")
    assert product.samples()[0]["prompt_ids"] == prompt
    shutil.rmtree(first)
    os.kill(product.pid_of("policy"), signal.SIGKILL)
    errors = product.out / "errors.jsonl"
    wait_for(lambda: errors.exists() and '"source"' in errors.read_text())
