"""Times llama.cpp's own batched benchmark on a Llama model: llama_batched.py TASK. TASK is JSON.

That program feeds random tokens and draws none, and here all sequences share one prompt of the
task's mean length. Both favour it.
"""

import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import gguf
import ml_dtypes
from results import hand_back
from safetensors.numpy import load_file

PROGRAM = Path(sys.executable).with_name("llama-batched-bench")


def write_gguf(model: Path, precision: str, path: Path) -> None:
    """Only for timing: it has no tokenizer, and leaves the rotary pairs in transformers' order."""
    config = json.loads((model / "config.json").read_text())
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config["vocab_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, tensor in load_file(model / "model.safetensors").items():
        renamed = names.get_name(name, try_suffixes=[".weight"])
        if precision == "bf16" and tensor.ndim == 2:
            bits = tensor.astype(ml_dtypes.bfloat16).view("uint16")
            writer.add_tensor(renamed, bits, raw_dtype=gguf.GGMLQuantizationType.BF16)
        else:
            writer.add_tensor(renamed, tensor.astype("float32"))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def run(task: dict[str, Any], model: Path, flash: str) -> dict[str, Any]:
    rows = len(task["prompts"]) * task["samples"]
    prompt = round(statistics.mean(map(len, task["prompts"])))
    cache = "bf16" if task["precision"] == "bf16" else "f32"
    flags = {
        "--model": model, "--threads": len(os.sched_getaffinity(0)), "--flash-attn": flash,
        "--cache-type-k": cache, "--cache-type-v": cache, "--output-format": "jsonl",
        "--ctx-size": rows * (prompt + task["new_tokens"]),
        "-npp": prompt, "-ntg": task["new_tokens"], "-npl": rows,
    }  # fmt: skip
    command = [str(PROGRAM), "-pps", *(str(word) for pair in flags.items() for word in pair)]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    (line,) = re.findall(r"^\{.*", output, re.MULTILINE)
    return {"seconds": json.loads(line)["t"], "lengths": [task["new_tokens"]] * rows}


if __name__ == "__main__":
    task = json.loads(sys.argv[1])
    with tempfile.TemporaryDirectory() as folder:
        model = Path(folder, "model.gguf")
        write_gguf(Path(task["model"]), task["precision"], model)
        flash = min(["on", "off"], key=lambda choice: run(task, model, choice)["seconds"])
        rounds = [run(task, model, flash) for _ in range(task["rounds"])]
    (record,) = Path(sys.prefix, "conda-meta").glob("llama.cpp-*.json")
    version = json.loads(record.read_text())["version"]
    hand_back(versions=f"llama.cpp {version} with flash attention {flash}", rounds=rounds)
