"""`rankherd plan`, on the shapes of real models and against what a job then measures."""

import json
import shutil

import pytest
import torch
from product import FIXTURES, ROOT, cases, full
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    LlamaConfig,
    Qwen2Config,
    Qwen3Config,
)

GIB = 1 << 30
QWEN3_8B = Qwen3Config(
    hidden_size=4096,
    intermediate_size=12288,
    num_hidden_layers=36,
    num_attention_heads=32,
    num_key_value_heads=8,
    vocab_size=151936,
)
QWEN2_32B = Qwen2Config(
    hidden_size=5120,
    intermediate_size=27648,
    num_hidden_layers=64,
    num_attention_heads=40,
    num_key_value_heads=8,
    vocab_size=152064,
)
CLUSTER = [
    "device=cuda",
    "precision=auto",
    "resources={nodes: 16, slots_per_node: 8}",
    "data={train: absent.jsonl, prompts_per_step: 128, max_prompt_tokens: 2048}",
    "policy.parallel={dp: auto, tp: 8, cp: 2, sp: true, zero: 1}",
    "policy.activation_checkpointing=true",
    "policy.micro_batch_tokens=65536",
    "rollout={parallel: {tp: 4}, max_new_tokens: 30720}",
    "--gpu-memory=80",
]


def config_only(product, config):
    config.save_pretrained(product.folder / "shape")
    return f"model={product.folder / 'shape'}"


def plan(product, *arguments):
    return json.loads(product.call("plan", product.job, *arguments, "--json").stdout)


def job_of_six_layers(product):
    model = product.folder / "model"
    shape = {"hidden_size": 128, "intermediate_size": 384, "num_attention_heads": 4}
    config = LlamaConfig(**shape, num_hidden_layers=6, vocab_size=2000)
    AutoModelForCausalLM.from_config(config).save_pretrained(model)
    shutil.copy(FIXTURES / "llama/tokenizer.json", model)
    return job_with_full_micro_batches(product, model, distinct_rows())


def job_with_full_micro_batches(product, model, rows):
    data = product.write_rows("rows.jsonl", rows)
    return [
        f"model={model}",
        f"data={{train: {data}, chat_template: none, overlong: truncate, max_prompt_tokens: 500}}",
        # The plan is for full micro-batches, so the budget is one that these rows reach or fit in.
        *["steps=1", "rollout.ignore_eos=true", "policy.micro_batch_tokens=4096"],
    ]


def distinct_rows():
    """The plan does not count on the prefix cache, which would compute equal prompts only once."""
    return [{"prompt": f"{n} {n + 4} " * 500} for n in range(4)]


def assert_planned_as_measured(product, settings):
    product.run(*settings)
    (measured,) = product.metrics()
    planned = plan(product, *settings)["roles"]["policy"]
    assert planned["held_bytes"] / GIB == pytest.approx(measured["perf/memory_gb/held"], 0.01, 1e-6)
    for phase in ("generate", "reference", "train"):
        peak = measured[f"perf/memory_gb/{phase}"]
        assert planned["peak_bytes"][phase] / GIB == pytest.approx(peak, rel=0.2), phase


def test_a_frozen_tower_takes_no_memory_for_gradients_and_optimizer_state(product):
    shape = ROOT / "examples/shapes/qwen3-vl-30b-a3b"
    with torch.device("meta"):
        model = AutoModelForImageTextToText.from_config(AutoConfig.from_pretrained(shape))
    trained, frozen = (
        plan(product, f"model={shape}", f"policy.freeze_vision={value}")["roles"]["policy"]
        for value in ("false", "true")
    )
    saved = trained["held_bytes"] - frozen["held_bytes"]
    assert saved == pytest.approx(12 * model.model.visual.num_parameters(), rel=0.01)


def test_experts_that_do_not_fit_are_told_to_spread(product):
    job = [ROOT / "examples/qwen3-vl-30b-a3b-geometry.yaml", "--gpu-memory=80"]
    job += [f"model={ROOT / 'examples/shapes/qwen3-vl-30b-a3b'}", "policy.offload=false"]
    result = product.call("plan", *job, "policy.parallel={dp: 4, tp: 4}")
    assert "raise policy.parallel.ep" in result.stderr


def test_a_large_job_is_planned_from_its_config_alone(product):
    model = config_only(product, QWEN2_32B)
    with torch.device("meta"):
        parameters = AutoModelForCausalLM.from_config(QWEN2_32B).num_parameters()
    planned = plan(product, model, *CLUSTER)
    assert (planned["parameters"], planned["slots"]) == (parameters, 128)
    assert [role["dp"] for role in planned["roles"].values()] == [8, 8, 32]
    policy = planned["roles"]["policy"]
    # For each parameter: its weight and its gradient, the optimizer's state, and two more models.
    by_hand = parameters * ((2 + 4) / 8 + 12 / 128 + 2 / 8 + 2 / 4)
    assert policy["held_bytes"] == pytest.approx(by_hand, rel=0.01)
    assert by_hand < policy["peak_bytes"]["train"] < 72 * GIB

    result = product.call("plan", product.job, model, *CLUSTER)
    assert "policy     128    dp 8 x cp 2 x tp 8, sp, zero 1" in result.stdout
    assert "15    policy/120-127 (dp 7, cp 1, tp 0-7)" in result.stdout
    assert "peak in generate" in result.stdout
    assert result.stderr == ""
    assert product.processes() == []
    assert not (product.folder / "runs").exists()

    unsharded = product.call(
        "plan", product.job, model, *CLUSTER, "policy.parallel={dp: 129}", "rollout.parallel.tp=1"
    )
    assert "raise policy.parallel.zero" in unsharded.stderr
    assert "`resources` is too little" in unsharded.stderr


def test_the_large_example_fits_its_gpus(product):
    example = ROOT / "examples/qwen3-8b-math.yaml"
    result = product.call("plan", example, config_only(product, QWEN3_8B), "--gpu-memory=80")
    assert "dp 4 x cp 2 x tp 2, sp, zero 3" in result.stdout
    assert result.stderr == ""


@pytest.mark.parametrize(
    ("example", "shape", "loader", "mesh"),
    [
        ("qwen2.5-32b-long", "qwen2.5-32b", AutoModelForCausalLM, "dp 8 x cp 2 x tp 8, sp"),
        (
            "qwen3-vl-30b-a3b-geometry",
            "qwen3-vl-30b-a3b",
            AutoModelForImageTextToText,
            "dp 2 x tp 4 x pp 2, ep 8, sp, zero 1; stages of 24 + 24 layers; "
            "16 of 128 experts a rank",
        ),
    ],
)
def test_so_do_the_larger_ones(product, example, shape, loader, mesh):
    shape = ROOT / "examples/shapes" / shape
    job = ["plan", ROOT / f"examples/{example}.yaml", f"model={shape}", "--gpu-memory=80"]
    result = product.call(*job)
    assert mesh in result.stdout
    assert result.stderr == ""
    with torch.device("meta"):
        parameters = loader.from_config(AutoConfig.from_pretrained(shape)).num_parameters()
    assert json.loads(product.call(*job, "--json").stdout)["parameters"] == parameters


@pytest.mark.parametrize(
    ("model", "layout", "cause"),
    [
        ("llama", "policy.parallel.pp=3", "pp is 3, and the model has 2 layers"),
        ("llama", "policy.parallel={pp: 2, stage_layers: [2, 1]}", "adds up to 3"),
        ("llama", "policy.parallel={dp: 2, ep: 2}", "the model has no experts"),
        ("qwen3_moe", "policy.parallel={dp: 12, ep: 12}", "the model has 10 experts"),
        ("qwen3_5_moe", "policy.parallel.tp=3", "does not divide the 4 key heads"),
        ("llama", "policy.routing_replay=true", "the model has no experts"),
    ],
)
def test_stages_and_experts_must_suit_the_model(product, model, layout, cause):
    said = product.call("plan", product.job, f"model={FIXTURES / model}", layout, status=2).stderr
    assert cause in said


@pytest.mark.parametrize(
    ("shape", "billions"),
    [
        ("mistral-7b", 7.2),
        ("smollm3-3b", 3.1),
        ("phi-4", 14.7),
        ("olmo-2-7b", 7.3),
        ("olmo-3-7b", 7.3),
        ("gemma-3-4b", 3.9),
        ("glm-4.5-air", 106.9),
        ("qwen3.5-9b", 9.4),
        ("qwen3.5-35b-a3b", 35.1),
    ],
)
def test_a_real_model_of_each_family_is_planned(product, shape, billions):
    folder = ROOT / "examples/shapes" / shape
    config = AutoConfig.from_pretrained(folder)
    sees = shape.startswith("qwen")
    with torch.device("meta"):
        model = (AutoModelForImageTextToText if sees else AutoModelForCausalLM).from_config(
            config if sees else config.get_text_config()
        )
    job = [f"model={folder}", "device=cuda", "precision=auto", "--gpu-memory=80"]
    job += ["policy.parallel={dp: 32, tp: 2, zero: 3}", "rollout.parallel={tp: 2, zero: 3}"]
    planned = plan(product, *job)
    assert planned["parameters"] == model.num_parameters()
    assert round(planned["parameters"] / 1e9, 1) == billions
    assert max(planned["roles"]["policy"]["peak_bytes"].values()) < 72 * GIB


def test_an_open_dp_is_one_that_ep_divides(product):
    layout = [
        "resources={nodes: 1, slots_per_node: 14}",
        "policy.parallel={dp: auto, pp: 2, ep: 3}",
    ]
    assert plan(product, f"model={FIXTURES / 'qwen3_moe'}", *layout)["roles"]["policy"]["dp"] == 6


@pytest.mark.parametrize(
    ("layout", "cause"),
    [
        (["policy.parallel={dp: 2, tp: 3}"], "does not divide the model's 40 query heads"),
        (["policy.parallel={tp: 10, cp: 2}"], "neither divides the model's 8 KV heads"),
        (["policy.parallel.dp=6", "rollout.parallel.tp=3"], "rollout.parallel.tp is 3"),
        (["policy.parallel.tp=3", "rollout.parallel.tp=3"], "policy.parallel.tp is 3"),
        (["policy.parallel={dp: auto, tp: 3}", "resources={nodes: 2, slots_per_node: 8}"], "is 3"),
        (["policy.parallel.tp=8", "resources.slots_per_node=4"], "does not fit in a node"),
    ],
)
def test_an_impossible_layout_is_refused_with_ones_that_work(product, layout, cause):
    model = config_only(product, QWEN2_32B)
    first, *nearest = product.call(
        "plan", product.job, model, *layout, status=2
    ).stderr.splitlines()
    assert cause in first
    assert nearest
    for line in nearest:
        product.call("plan", product.job, model, *layout, *line.partition("(")[0].split())


def test_run_and_submit_refuse_it_in_the_same_words(cluster, product):
    said = product.call("plan", product.job, "policy.parallel.tp=3", status=2).stderr
    for command in ("run", "submit"):
        result = product.call(command, product.job, "policy.parallel.tp=3", status=2)
        assert all(
            line.strip() in result.stderr for line in said.removeprefix("rankherd:").splitlines()
        )


@pytest.mark.parametrize(
    "layout",
    [
        ["policy.parallel={dp: 2, zero: 3}", "policy.offload=true", "reference.offload=true"],
        ["policy.parallel={tp: 2, cp: 2, sp: true, zero: 1}"],
        full(["policy.parallel={cp: 6, zero: 3}", "policy.activation_checkpointing=true"]),
        full(["grpo.samples_per_prompt=64", "rollout.max_new_tokens=2", "rollout.top_p=0.9"]),
        full(["policy.parallel={pp: 3, stage_layers: [3, 2, 1]}"]),
    ],
    ids=["offload", "mixed", "context", "samples", "stages"],
)
@pytest.mark.slow
def test_the_estimate_is_near_what_is_then_measured(product, layout):
    assert_planned_as_measured(product, [*job_of_six_layers(product), *layout])


@pytest.mark.slow
def test_a_middle_stage_has_room_for_the_weights_that_it_gathers(product):
    settings = job_of_six_layers(product)
    settings += ["policy.parallel={dp: 2, pp: 3, zero: 3, stage_layers: [0, 6, 0]}"]
    settings += ["policy.activation_checkpointing=true"]
    product.run(*settings)
    (measured,) = product.metrics()
    planned = plan(product, *settings)["roles"]["policy"]
    assert (planned["peak_bytes"]["train"] - planned["held_bytes"]) / GIB == pytest.approx(
        measured["perf/memory_gb/train"] - measured["perf/memory_gb/held"], rel=0.1
    )


@pytest.mark.parametrize(
    ("model", "layout"),
    [
        full("qwen3_moe", "policy.parallel={tp: 2, sp: true}"),
        full("qwen3_moe", "policy.parallel={dp: 2, tp: 2, ep: 4, zero: 1}"),
        full("qwen3_moe", "policy.activation_checkpointing=true"),
        full("qwen2_5_vl", "policy.parallel.cp=2"),
        full("qwen3_vl", "policy={freeze_vision: true, activation_checkpointing: true}"),
        full("qwen3_vl", "policy.activation_checkpointing=true"),
        ("qwen3_vl_moe", "policy.parallel={dp: 2, pp: 2, ep: 2}"),
    ],
)
@pytest.mark.slow
def test_so_it_is_with_experts_and_images(product, model, layout):
    pictures = pytest.importorskip("pictures", reason="needs Pillow")
    folder = shutil.copytree(FIXTURES / model, product.folder / "model")
    config = AutoConfig.from_pretrained(folder)
    config.get_text_config().update({"hidden_size": 128, "intermediate_size": 384, "head_dim": 16})
    if "moe" in model:
        config.get_text_config().moe_intermediate_size = 96
    rows = distinct_rows()
    loader = AutoModelForCausalLM
    if "vl" in model:
        config.text_config.num_attention_heads = 8
        config.text_config.rope_parameters["mrope_section"] = [4, 2, 2]
        config.vision_config.update(
            {"hidden_size": 32, "intermediate_size": 96, "out_hidden_size": 128}
        )
        for n in range(4):
            product.write(f"{n}.png", pictures.encoded(pictures.draw_picture(n, 8 * 16, 8 * 31)))
        rows = [{"prompt": "1", "image": f"{n}.png"} for n in range(4)]
        loader = AutoModelForImageTextToText
    torch.manual_seed(0)
    loader.from_config(config, dtype=torch.float32).save_pretrained(folder)
    settings = job_with_full_micro_batches(product, folder, rows)
    # The layout comes first, since `policy={...}` would drop the size of the micro-batches.
    assert_planned_as_measured(product, [layout, *settings, "data.max_pixels=32000"])


FAMILIES = ["mistral", "smollm3", "phi3", "olmo2", "olmo3", "gemma3", "glm4_moe"]
FAMILIES += ["qwen3_5", "qwen3_5_moe"]


@pytest.mark.parametrize(
    ("model", "layout"),
    cases(
        [(model, "{}") for model in FAMILIES]
        + [(model, "{cp: 2, tp: 2, sp: true}") for model in ("gemma3", "olmo3", "qwen3_5")],
        [("gemma3", "{}"), ("qwen3_5", "{}")],
    ),
)
def test_so_it_is_with_each_family(product, model, layout):
    folder = product.folder / "model"
    config = AutoConfig.from_pretrained(FIXTURES / model).get_text_config()
    wider = {"hidden_size": 128, "intermediate_size": 384, "moe_intermediate_size": 96}
    wider |= {"linear_key_head_dim": 32, "linear_value_head_dim": 32, "sliding_window": 128}
    wider |= {"original_max_position_embeddings": 512, "head_dim": 24}
    config.update({key: x for key, x in wider.items() if getattr(config, key, None)})
    if model == "phi3":
        config.rope_parameters = {
            "rope_type": "default",
            "rope_theta": 100.0,
            "partial_rotary_factor": 1.0,
        }
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config, dtype=torch.float32).save_pretrained(folder)
    shutil.copy(FIXTURES / "llama/tokenizer.json", folder)
    settings = job_with_full_micro_batches(product, folder, distinct_rows())
    assert_planned_as_measured(product, [*settings, f"policy.parallel={layout}"])
