"""Loads `rankherd serve` and llama.cpp's server in turn, with the same clients: servers.py TASK.

TASK is JSON. Each round has prompts of its own, so neither server finds them in its cache.
"""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from llama_files import llama_version, write_gguf
from results import hand_back

KEY = "a-key-for-the-benchmark"
PATIENCE = 600


def complete(port: int, prompt: list[int], tokens: int) -> Any:
    body = {"prompt": prompt, "max_tokens": tokens, "temperature": 0, "ignore_eos": True}
    headers = {"Authorization": f"Bearer {KEY}", "Content-Type": "application/json"}
    url = f"http://127.0.0.1:{port}/v1/completions"
    request = urllib.request.Request(url, json.dumps(body).encode(), headers)
    with urllib.request.urlopen(request, timeout=PATIENCE) as response:
        return json.load(response)


@contextlib.contextmanager
def running(command: list[Any], port: int) -> Iterator[None]:
    env = {**os.environ, "RANKHERD_TOKEN": KEY}
    with subprocess.Popen(list(map(str, command)), env=env, stderr=subprocess.DEVNULL) as server:
        try:
            while server.poll() is None:
                with contextlib.suppress(OSError):
                    complete(port, [1, 2, 3], 2)
                    break
                time.sleep(0.2)
            yield
        finally:
            server.terminate()


def load(port: int, prompts: list[list[int]], task: dict[str, Any]) -> dict[str, Any]:
    start = time.perf_counter()
    with ThreadPoolExecutor(task["clients"]) as clients:
        answers = list(clients.map(lambda own: complete(port, own, task["new_tokens"]), prompts))
    tokens = sum(answer["usage"]["completion_tokens"] for answer in answers)
    texts = [answer["choices"][0]["text"] for answer in answers]
    return {"rate": tokens / (time.perf_counter() - start), "texts": texts}


def llama_command(task: dict[str, Any], model: Path, flash: str, port: int) -> list[Any]:
    longest = max(len(prompt) for prompts in task["rounds"] for prompt in prompts)
    flags = {
        "--model": model, "--port": port, "--api-key": KEY, "--parallel": task["clients"],
        "--threads": len(os.sched_getaffinity(0)), "--threads-http": task["clients"] + 2,
        "--flash-attn": flash, "--cache-type-k": "f32", "--cache-type-v": "f32", "--cache-ram": 0,
        "--ctx-size": task["clients"] * (longest + task["new_tokens"] + 8),
    }  # fmt: skip
    program = Path(sys.executable).with_name("llama-server")
    return [program, "--offline", "--no-webui", *(word for pair in flags.items() for word in pair)]


if __name__ == "__main__":
    task = json.loads(sys.argv[1])
    ports = {"rankherd": 8001, "on": 8002, "off": 8003}
    own = [
        task["rankherd"],
        "serve",
        task["model"],
        "precision=fp32",
        "device=cpu",
        "--listen=:8001",
    ]
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as servers:
        model = Path(folder, "model.gguf")
        write_gguf(Path(task["model"]), "fp32", model)
        for name, port in ports.items():
            command = own if name == "rankherd" else llama_command(task, model, name, port)
            servers.enter_context(running(command, port))
        # The first round warms the servers up, and chooses llama.cpp's faster kind of attention.
        trial, *rounds = task["rounds"]
        rates = {
            name: load(port, trial[: task["clients"]], task)["rate"] for name, port in ports.items()
        }
        flash = max(["on", "off"], key=rates.__getitem__)
        results = [
            [load(ports[name], prompts, task) for name in ("rankherd", flash)] for prompts in rounds
        ]
    hand_back(versions=f"{llama_version()} with flash attention {flash}", rounds=results)
