"""Has transformers write a tiny model of each family that differs from Llama in its layers.

    python tests/oracle/make_families.py

They get what make_models.py gives its own, for long_batch.json, whose sequences are several windows
and several chunks of the recurrence long. Each also has its greedy response to the longest prompt.
"""

import json
import shutil

import torch
import transformers
from make_models import FIXTURES, SHAPE, make_batch, save_expected, save_tokenizer
from make_moe_and_vl import EXPERTS, PROMPTS, TOWER, save_processor
from pictures import process, processor_of
from replay import load_model
from safetensors.torch import load_file, save_file

TEXT = {**SHAPE, "bos_token_id": None, "pad_token_id": None}
SLIDING = ["sliding_attention", "full_attention", "sliding_attention"]
LINEAR = {
    **TEXT,
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 24,
    # Heads this narrow often recall almost nothing. With the usual epsilon, the norm after them
    # would magnify that until transformers' own bf16 and fp32 gradients had a cosine of 0.9.
    "rms_norm_eps": 0.01,
    "linear_num_key_heads": 4,
    "linear_key_head_dim": 6,
    "linear_value_head_dim": 5,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 100.0,
        "mrope_section": [1, 1, 1],
        "mrope_interleaved": True,
    },
}
LONG_ROPE = {
    "rope_type": "longrope",
    "rope_theta": 100.0,
    "partial_rotary_factor": 0.75,
    "short_factor": [1.0, 1.5, 2.0],
    "long_factor": [2.0, 5.0, 9.0],
}


def configs():
    gemma = {
        **TEXT,
        "num_hidden_layers": 3,
        "head_dim": 8,
        "query_pre_attn_scalar": 5,
        "sliding_window": 11,
        "layer_types": SLIDING,
        "pad_token_id": 0,
        "rope_parameters": {
            "full_attention": {"rope_type": "linear", "factor": 4.0, "rope_theta": 1000.0},
            "sliding_attention": {"rope_type": "default", "rope_theta": 50.0},
        },
    }
    siglip = {"hidden_size": 4, "intermediate_size": 4, "num_hidden_layers": 1}
    siglip |= {"num_attention_heads": 1, "image_size": 4, "patch_size": 2, "vision_use_head": False}
    return {
        "mistral": transformers.MistralConfig(**TEXT, sliding_window=8, head_dim=8),
        "smollm3": transformers.SmolLM3Config(**TEXT, no_rope_layer_interval=2),
        "phi3": transformers.Phi3Config(
            **TEXT | {"hidden_size": 32, "intermediate_size": 37},
            sliding_window=45,
            original_max_position_embeddings=300,
            rope_parameters=LONG_ROPE,
        ),
        "olmo2": transformers.Olmo2Config(**TEXT, attention_bias=True),
        "olmo3": transformers.Olmo3Config(
            **TEXT | {"num_hidden_layers": 3}, sliding_window=5, layer_types=SLIDING
        ),
        "gemma3": transformers.Gemma3Config(
            text_config=gemma, vision_config=siglip, mm_tokens_per_image=1, eos_token_id=2
        ),
        "glm4_moe": transformers.Glm4MoeConfig(
            **TEXT | {"num_hidden_layers": 3},
            **EXPERTS | {"num_experts_per_tok": 3},
            head_dim=12,
            partial_rotary_factor=1 / 3,
            attention_bias=True,
            use_qk_norm=True,
            n_routed_experts=9,
            n_group=3,
            topk_group=2,
            routed_scaling_factor=2.5,
        ),
        "qwen3_5_moe": transformers.Qwen3_5MoeTextConfig(
            **{key: value for key, value in LINEAR.items() if key != "intermediate_size"},
            **EXPERTS,
            linear_num_value_heads=8,
            num_experts=5,
            shared_expert_intermediate_size=7,
        ),
        "qwen3_5": transformers.Qwen3_5Config(
            text_config={**LINEAR, "linear_num_value_heads": 4},
            vision_config={**TOWER, "depth": 1, "num_position_embeddings": 25},
            tie_word_embeddings=True,
        ),
    }


@torch.no_grad()
def randomize(model):
    """Default norms and biases would hide a mistake in either."""
    for name, module in model.named_modules():
        adds_one = type(module).__name__ in ("Gemma3RMSNorm", "Qwen3_5RMSNorm", "Qwen3_5MoeRMSNorm")
        for key, parameter in module.named_parameters(recurse=False):
            is_scale = "norm" in name and key == "weight" and not adds_one
            parameter.normal_(mean=float(is_scale), std=0.5 if "conv1d" in name else 0.15)
            if key == "A_log":
                # Some heads forget within a token, and others remember over many chunks.
                parameter.copy_(torch.linspace(-5, 2, len(parameter)))
    model.to(torch.bfloat16)
    for module in model.modules():
        if hasattr(module, "e_score_correction_bias"):
            # Rounding these to bf16 would change some choices. Much larger ones would cause ties.
            module.e_score_correction_bias = 2 + 0.05 * torch.randn(module.n_routed_experts)


def add_speculative_head(folder):
    path = folder / "model.safetensors"
    head = {"mtp.fc.weight": torch.randn(3, 5).bfloat16(), "mtp.norm.weight": torch.randn(3)}
    save_file(load_file(path) | head, path, {"format": "pt"})


def greedy(folder, prompt):
    tokens = torch.tensor([prompt])
    response = load_model(folder).generate(
        tokens,
        attention_mask=torch.ones_like(tokens),
        do_sample=False,
        max_new_tokens=40,
        eos_token_id=None,
    )
    return {"prompt": prompt, "response": response[0, len(prompt) :].tolist()}


def main():
    torch.manual_seed(0)
    batch = make_batch([(7, [5, 1, 9]), (1, [3, 40]), (150, [70, 2, 33])])
    (FIXTURES / "long_batch.json").write_text(json.dumps(batch) + "\n")
    for name, config in configs().items():
        folder = FIXTURES / name
        shutil.rmtree(folder, ignore_errors=True)
        loader = transformers.AutoModelForCausalLM
        if hasattr(config, "vision_config"):
            loader = transformers.AutoModelForImageTextToText
        model = loader.from_config(config)
        randomize(model)
        model.save_pretrained(folder)
        save_tokenizer(folder, with_bos=False)
        if name == "qwen3_5":
            add_speculative_head(folder)
            save_processor(folder, mean=[0.4, 0.5, 0.6], std=[0.3, 0.4, 0.5])
            pictures = json.loads((FIXTURES / "pictures.json").read_text())
            save_expected(folder, pictures, [process(processor_of(folder), p) for p in PROMPTS])
        else:
            save_expected(folder, batch)
        # The tokens from 290 on mark images.
        more = {
            "batch": "pictures.json" if name == "qwen3_5" else "long_batch.json",
            "greedy": greedy(folder, [token % 290 for token in batch["groups"][-1]["prompt"]]),
        }
        expected = json.loads((folder / "expected.json").read_text())
        (folder / "expected.json").write_text(json.dumps(expected | more) + "\n")


if __name__ == "__main__":
    main()
