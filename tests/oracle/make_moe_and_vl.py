"""Has transformers write the tiny models of tests/fixtures that have experts or a vision tower.

    python tests/oracle/make_moe_and_vl.py

They get what make_models.py gives its own. Those with a tower are scored on pictures.json, which
also has transformers' positions. Between the models and their gradients, which are saved as
transformers holds them, every spelling of the weights occurs.
"""

import base64
import json
import shutil

import torch
import transformers
from make_models import FIXTURES, SHAPE, make_batch, save_expected, save_tokenizer
from pictures import draw_picture, process, processor_of
from replay import load_model
from safetensors.torch import load_file, save_file

TEMPLATE = """\
{% for message in messages %}
<|turn|>{{ message.role }}
{% if message.content is string %}{{ message.content }}{% else %}
{% for part in message.content %}
{% if part.type == 'image' %}<|vision_start|><|image_pad|><|vision_end|>\
{% else %}{{ part.text }}{% endif %}
{% endfor %}
{% endif %}<|end|>
{% endfor %}
{% if add_generation_prompt %}<|turn|>assistant
{% endif %}"""
MARKS = {
    "vision_start_token_id": "<|vision_start|>",
    "vision_end_token_id": "<|vision_end|>",
    "image_token_id": "<|image_pad|>",
    "video_token_id": "<|video_pad|>",
}
TEXT = {**SHAPE, "num_hidden_layers": 3, "bos_token_id": None}
EXPERTS = {"moe_intermediate_size": 8, "num_experts_per_tok": 2}
TOWER = {
    "depth": 3,
    "hidden_size": 16,
    "intermediate_size": 20,
    "num_heads": 2,
    "patch_size": 4,
    "out_hidden_size": 24,
}
QWEN3_TOWER = {**TOWER, "num_position_embeddings": 25, "deepstack_visual_indexes": [0, 2]}
QWEN3_ROPE = {
    "rope_theta": 100.0,
    "rope_type": "default",
    "mrope_section": [4, 2, 2],
    "mrope_interleaved": True,
}
# They need no scaling, so their own pixels are those that the model sees.
PROMPTS = [
    ["What is", draw_picture(0, 24, 40), "and", draw_picture(1, 16, 8), "?"],
    ["Count all"],
    [draw_picture(2, 56, 32), "the sum"],
]


def save_weights(name, config, loader):
    folder = FIXTURES / name
    shutil.rmtree(folder, ignore_errors=True)
    model = loader.from_config(config)
    with torch.no_grad():
        for key, parameter in model.named_parameters():
            is_scale = ("norm" in key or "ln_q" in key) and key.endswith("weight")
            parameter.normal_(mean=1.0 if is_scale else 0.0, std=0.15)
    model.to(torch.bfloat16).save_pretrained(folder)
    save_tokenizer(folder, with_bos=False)
    return folder


def edit_json(path, change):
    contents = json.loads(path.read_text())
    path.write_text(json.dumps(change(contents), indent=2) + "\n")


def save_processor(folder, mean, std):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(list(MARKS.values()), special_tokens=True)
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder)
    ids = {key: tokenizer.convert_tokens_to_ids(mark) for key, mark in MARKS.items()}
    edit_json(folder / "config.json", lambda config: config | ids)
    transformers.Qwen2VLImageProcessorPil(
        patch_size=4,
        size={"shortest_edge": 128, "longest_edge": 2048},
        image_mean=mean,
        image_std=std,
    ).save_pretrained(folder)


def as_on_the_hub(config):
    """Qwen2.5-VL's own configs have the decoder's keys at the top."""
    text = config.pop("text_config")
    rope = text.pop("rope_parameters")
    scaling = {"type": "mrope", "mrope_section": rope["mrope_section"]}
    return text | config | {"rope_theta": rope["rope_theta"], "rope_scaling": scaling}


def transpose_experts(folder):
    """As transformers 4 saved Qwen3-VL-MoE."""
    path = folder / "model.safetensors"
    weights = load_file(path)
    for name in [name for name in weights if ".experts." in name]:
        weights[name] = weights[name].transpose(1, 2).contiguous()
    save_file(weights, path, {"format": "pt"})


def make_pictures_batch(folder, processed):
    batch = make_batch([(1, [5, 1, 9]), (1, [3, 4]), (1, [12, 2])])
    model = load_model(folder).model
    for group, parts, inputs in zip(batch["groups"], PROMPTS, processed, strict=True):
        tokens, kinds = inputs["input_ids"], inputs["mm_token_type_ids"]
        grids = inputs.get("image_grid_thw", torch.zeros(0, 3, dtype=torch.long))
        starts = (kinds[0].diff() == 1).nonzero().flatten() + 1
        pictures = [part for part in parts if not isinstance(part, str)]
        group["prompt"] = tokens[0].tolist()
        group["positions"] = model.get_rope_index(tokens, kinds, grids)[0][:, 0].tolist()
        group["images"] = [
            {
                "start": start,
                "rows": height // 2,
                "columns": width // 2,
                "pixels": base64.b64encode(picture.tobytes()).decode(),
            }
            for start, (_, height, width), picture in zip(
                starts.tolist(), grids.tolist(), pictures, strict=True
            )
        ]
    return batch


def main():
    torch.manual_seed(0)
    # Ten experts are no multiple of 4 or 8, and its second layer has none.
    moe = transformers.Qwen3MoeConfig(
        **TEXT | {"num_hidden_layers": 4},
        **EXPERTS,
        num_experts=10,
        head_dim=8,
        mlp_only_layers=[1],
        tie_word_embeddings=True,
    )
    folder = save_weights("qwen3_moe", moe, transformers.AutoModelForCausalLM)
    save_expected(folder, json.loads((FIXTURES / "batch.json").read_text()))

    qwen2_rope = {"rope_theta": 100.0, "rope_type": "default", "mrope_section": [1, 1, 1]}
    qwen3_text = {**TEXT, "head_dim": 16, "rope_parameters": QWEN3_ROPE}
    configs = {
        "qwen2_5_vl": transformers.Qwen2_5_VLConfig(
            text_config={**TEXT, "rope_parameters": qwen2_rope},
            vision_config={**TOWER, "window_size": 16, "fullatt_block_indexes": [1]},
        ),
        "qwen3_vl": transformers.Qwen3VLConfig(
            text_config=qwen3_text, vision_config=QWEN3_TOWER, tie_word_embeddings=True
        ),
        "qwen3_vl_moe": transformers.Qwen3VLMoeConfig(
            text_config={**qwen3_text, **EXPERTS, "num_experts": 16}, vision_config=QWEN3_TOWER
        ),
    }
    for name, config in configs.items():
        folder = save_weights(name, config, transformers.AutoModelForImageTextToText)
        save_processor(folder, mean=[0.4, 0.5, 0.6], std=[0.3, 0.4, 0.5])
        if name == "qwen2_5_vl":
            edit_json(folder / "config.json", as_on_the_hub)
        if name == "qwen3_vl_moe":
            transpose_experts(folder)
        processed = [process(processor_of(folder), parts) for parts in PROMPTS]
        batch = make_pictures_batch(folder, processed)
        save_expected(folder, batch, processed)
    (FIXTURES / "pictures.json").write_text(json.dumps(batch) + "\n")


if __name__ == "__main__":
    main()
