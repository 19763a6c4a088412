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

from llama_files import llama_version, write_gguf
from results import hand_back

PROGRAM = Path(sys.executable).with_name("llama-batched-bench")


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
    hand_back(versions=f"{llama_version()} with flash attention {flash}", rounds=rounds)
