"""Has transformers write the tiny models of tests/fixtures and examples/tiny-model.

    python tests/oracle/make_models.py

Each fixture also gets expected.json and gradients/: the log-probs, and the gradients
of the GRPO loss, for the batch in batch.json.
"""

import json
import random
import shutil
import statistics
from pathlib import Path

import torch
import transformers
from replay import grpo_loss, load_model, score_response
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

ROOT = Path(__file__).resolve().parents[2]
FIXTURES = ROOT / "tests/fixtures"
SPECIAL = ["<|begin|>", "<|turn|>", "<|end|>"]
TEMPLATE = """\
{{ bos_token or '' }}
{%- if messages[0].role != 'system' %}<|turn|>system
Count <all> & {{ {'in': 'é'} | tojson }}.<|end|>
{% endif %}
{% for message in messages %}
    {% if message.role not in ['system', 'user', 'assistant'] %}
        {{- raise_exception('unknown role ' + message.role) }}
    {% endif %}
<|turn|>{{ message.role }}
{{ message.content | trim }}<|end|>
{% endfor %}
{% if add_generation_prompt %}
<|turn|>assistant
{% if enable_thinking is defined and not enable_thinking %}Briefly:{% endif %}
{% endif %}"""
SHAPE = {
    "vocab_size": 300,
    "hidden_size": 24,
    "intermediate_size": 40,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "eos_token_id": 2,
}
# The settings that batch.json leaves out.
PLAIN_LOSS = {"objective": "ppo", "dual_clip": 3.0, "importance_cap": 0, "entropy_coef": 0}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
YARN_ROPE = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}


def save_tokenizer(folder, with_bos):
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=290,  # Less than the model's, as in real Qwen checkpoints.
        special_tokens=SPECIAL,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator(["What is the sum of system user assistant Count all"] * 2, trainer)
    if with_bos:
        backend.post_processor = processors.TemplateProcessing(
            single="<|begin|> $A", special_tokens=[("<|begin|>", 0)]
        )
        tokenizer = transformers.PreTrainedTokenizerFast(
            tokenizer_object=backend, bos_token="<|begin|>", eos_token="<|end|>"
        )
    else:
        bpe = json.loads(backend.to_str())["model"]
        tokenizer = transformers.Qwen2Tokenizer(
            vocab=bpe["vocab"],
            merges=[tuple(pair) for pair in bpe["merges"]],
            unk_token=None,
            eos_token="<|end|>",
            pad_token="<|end|>",
            extra_special_tokens=["<|turn|>"],
        )
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder)


def respell_as_version_4(folder):
    """transformers 5 still reads this spelling, and most models on the hub have it."""
    config = json.loads((folder / "config.json").read_text())
    rope = config.pop("rope_parameters")
    config["rope_theta"] = rope.pop("rope_theta")
    config["rope_scaling"] = rope
    config["torch_dtype"] = config.pop("dtype")
    if config["model_type"] == "qwen2":
        rope["type"] = rope.pop("rope_type")
        del config["layer_types"]
        config["sliding_window"] = 4096
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    settings["chat_template"] = (folder / "chat_template.jinja").read_text()
    (folder / "chat_template.jinja").unlink()
    (folder / "tokenizer_config.json").write_text(json.dumps(settings, indent=2) + "\n")


def make_batch(shapes=((7, [5, 1, 9]), (1, [3, 4]), (70, [12, 2, 6]))):
    """Ragged groups. The old and reference log-probs put tokens on every branch of the loss."""
    draw = random.Random(0)
    groups = []
    for prompt_length, lengths in shapes:
        samples = [
            {
                "response": [draw.randrange(300) for _ in range(length)],
                "advantage": round(draw.uniform(-2, 2), 3),
                "old_logprobs": [round(draw.gauss(-6, 0.8), 3) for _ in range(length)],
                "ref_logprobs": [round(draw.gauss(-6, 2), 3) for _ in range(length)],
            }
            for length in lengths
        ]
        prompt = [draw.randrange(300) for _ in range(prompt_length)]
        groups.append({"prompt": prompt, "samples": samples})
    return {"temperature": 0.7, "clip_low": 0.2, "clip_high": 0.3, "kl_coef": 0.1, "groups": groups}


def save_expected(folder, batch, processed=None):
    """For a model with a tower, `processed` has its processor's result for each group."""
    model = load_model(folder)
    logprobs, entropies, losses = [], [], []
    for index, group in enumerate(batch["groups"]):
        for sample in group["samples"]:
            picked, entropy = score_response(
                model,
                group["prompt"],
                sample["response"],
                batch["temperature"],
                processed and processed[index],
            )
            old, ref, advantage = (
                torch.tensor(sample[key]) for key in ("old_logprobs", "ref_logprobs", "advantage")
            )
            losses.append(grpo_loss(picked, entropy, old, ref, old, advantage, PLAIN_LOSS | batch))
            logprobs += picked.tolist()
            entropies += entropy.tolist()
    loss = torch.cat(losses).mean()
    loss.backward()
    # The gradients form a model folder of their own, which the loader under test can read.
    gradients = folder / "gradients"
    gradients.mkdir()
    shutil.copy(folder / "config.json", gradients)
    found = {k: p.grad for k, p in model.named_parameters() if p.grad is not None}
    # A router's bias is part of the model, but is not trained.
    found |= {k: torch.zeros_like(b) for k, b in model.named_buffers() if k.endswith("_bias")}
    save_file(found, gradients / "model.safetensors")
    expected = {"loss": loss.item(), "entropy": statistics.mean(entropies), "logprobs": logprobs}
    (folder / "expected.json").write_text(json.dumps(expected) + "\n")


def save_fixture(name, config, dtype, batch, version_4=False, shard_size="1GB"):
    folder = FIXTURES / name
    shutil.rmtree(folder, ignore_errors=True)
    model = transformers.AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        # Default norms are all 1 and default biases all 0, which would hide a mistake in either.
        for key, parameter in model.named_parameters():
            parameter.normal_(mean=1.0 if "norm" in key else 0.0, std=0.15)
    model.to(dtype).save_pretrained(folder, max_shard_size=shard_size)
    save_tokenizer(folder, with_bos=config.model_type == "llama")
    if version_4:
        respell_as_version_4(folder)
    save_expected(folder, batch)


def save_three_axes(temperature):
    """The qwen2 fixture as Qwen2-VL's decoder: the log-prob of each token following itself."""
    causal = transformers.AutoModelForCausalLM.from_pretrained(
        FIXTURES / "qwen2", dtype=torch.float32
    )
    sections = [1, 1, 1]
    rope = {**causal.config.rope_parameters, "mrope_section": sections}
    config = transformers.Qwen2VLTextConfig(**SHAPE, rope_parameters=rope, rms_norm_eps=1e-6)
    decoder = transformers.Qwen2VLTextModel(config)
    decoder.load_state_dict(causal.model.state_dict())
    batches = []
    for shape in [(3, 3), (1, 3), (2, 7)]:
        tokens, positions = torch.randint(300, shape), torch.randint(20, (3, *shape))
        hidden = decoder(input_ids=tokens, position_ids=positions).last_hidden_state
        logprobs = (
            (causal.lm_head(hidden) / temperature).log_softmax(-1).gather(2, tokens[..., None])
        )
        batches.append(
            {
                "tokens": tokens.tolist(),
                "positions": positions.flatten().tolist(),
                "logprobs": logprobs.flatten().tolist(),
            }
        )
    fixture = {"mrope_section": sections, "batches": batches}
    (FIXTURES / "three_axes.json").write_text(json.dumps(fixture) + "\n")


def save_example():
    folder = ROOT / "examples/tiny-model"
    shutil.rmtree(folder, ignore_errors=True)
    vocabulary = {token: i for i, token in enumerate(["<|end|>", "?", *"0123456789 :after"])}
    backend = Tokenizer(models.BPE(vocabulary, merges=[], unk_token="?"))
    backend.decoder = decoders.Fuse()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|end|>")
    tokenizer.save_pretrained(folder)
    shape = {"vocab_size": len(vocabulary), "hidden_size": 64, "intermediate_size": 128}
    config = transformers.LlamaConfig(**{**SHAPE, **shape, "bos_token_id": None, "eos_token_id": 0})
    config.initializer_range = 0.05
    model = transformers.AutoModelForCausalLM.from_config(config)
    model.to(torch.bfloat16).save_pretrained(folder)


def main():
    torch.manual_seed(0)
    batch = make_batch()
    (FIXTURES / "batch.json").write_text(json.dumps(batch) + "\n")
    llama = transformers.LlamaConfig(
        **SHAPE,
        head_dim=16,
        attention_bias=True,
        mlp_bias=True,
        bos_token_id=0,
        rope_parameters={"rope_theta": 500.0, **LLAMA3_ROPE},
    )
    save_fixture("llama", llama, torch.float32, batch, version_4=True, shard_size="40KB")
    qwen2 = transformers.Qwen2Config(
        **SHAPE, tie_word_embeddings=True, rope_parameters={"rope_theta": 1000.0, **YARN_ROPE}
    )
    save_fixture("qwen2", qwen2, torch.float16, batch, version_4=True)
    yarn = {"rope_theta": 100.0, **YARN_ROPE, "beta_fast": 8, "truncate": False}
    qwen3 = transformers.Qwen3Config(
        **{**SHAPE, "num_key_value_heads": 1}, head_dim=16, rope_parameters=yarn
    )
    save_fixture("qwen3", qwen3, torch.bfloat16, batch)
    save_example()
    # Enough heads for tp 8, and sizes that no tp divides.
    odd = {"num_attention_heads": 8, "vocab_size": 301, "intermediate_size": 37}
    wide = transformers.Qwen3Config(
        **{**SHAPE, **odd}, head_dim=8, attention_bias=True, tie_word_embeddings=True
    )
    save_fixture("wide", wide, torch.bfloat16, batch)
    save_three_axes(batch["temperature"])


if __name__ == "__main__":
    main()
