"""Writes a SmolLM2 model in llama.cpp's format."""

import json
import sys
from pathlib import Path
from typing import Any

import gguf
import ml_dtypes
from safetensors.numpy import load_file


def llama_version() -> str:
    (record,) = Path(sys.prefix, "conda-meta").glob("llama.cpp-*.json")
    return f"llama.cpp {json.loads(record.read_text())['version']}"


def _add_tokenizer(writer: Any, model: Path, config: dict[str, Any]) -> None:
    saved = json.loads((model / "tokenizer.json").read_text())
    vocabulary = saved["model"]["vocab"]
    special = {token["content"] for token in saved["added_tokens"]}
    tokens = sorted(vocabulary, key=vocabulary.get)
    kinds = gguf.TokenType
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types([kinds.CONTROL if t in special else kinds.NORMAL for t in tokens])
    writer.add_token_merges(
        [m if isinstance(m, str) else " ".join(m) for m in saved["model"]["merges"]]
    )
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)


def write_gguf(model: Path, precision: str, path: Path) -> None:
    config = json.loads((model / "config.json").read_text())
    writer = gguf.GGUFWriter(path, "llama")
    _add_tokenizer(writer, model, config)
    writer.add_vocab_size(config["vocab_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    half_head = config["hidden_size"] // config["num_attention_heads"] // 2
    for name, tensor in load_file(model / "model.safetensors").items():
        renamed = names.get_name(name, try_suffixes=[".weight"])
        # llama.cpp rotates adjacent pairs, and transformers pairs the two halves of a head.
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            tensor = (
                tensor.reshape(-1, 2, half_head, tensor.shape[1])
                .swapaxes(1, 2)
                .reshape(tensor.shape)
            )
        if precision == "bf16" and tensor.ndim == 2:
            bits = tensor.astype(ml_dtypes.bfloat16).view("uint16")
            writer.add_tensor(renamed, bits, raw_dtype=gguf.GGMLQuantizationType.BF16)
        else:
            writer.add_tensor(renamed, tensor.astype("float32"))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
