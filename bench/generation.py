"""Tokens a second in generation alone: rankherd, transformers and llama.cpp, in turn."""

import json
import os
import statistics
import subprocess
import tempfile
from pathlib import Path
from typing import Any

from peer import KEEP_FREED_MEMORY, ratios, run_peer, spread
from product import BINARY
from transformers import AutoTokenizer
from workload import CASES, SAMPLES, Case, Workload, parser_for, positive

Task = dict[str, Any]
Round = dict[str, Any]
"""Its `seconds`, and the `lengths` of its responses."""


def task_for(workload: Workload, case: Case, rounds: int) -> Task:
    tokenizer = AutoTokenizer.from_pretrained(workload.model)
    prompts = [
        tokenizer.apply_chat_template(row["prompt"], add_generation_prompt=True)["input_ids"]
        for row in workload.rows[: case.prompts]
    ]
    return {
        "model": str(workload.model),
        "device": workload.device,
        "precision": workload.precision,
        "prompts": prompts,
        "samples": SAMPLES,
        "new_tokens": case.new_tokens,
        "stop_tokens": [] if case.ignore_eos else [tokenizer.eos_token_id],
        "rounds": rounds,
    }


def rates(rounds: list[Round]) -> list[float]:
    return [sum(one["lengths"]) / one["seconds"] for one in rounds]


def least_seconds(workload: Workload, task: Task, lengths: list[int]) -> tuple[float, float]:
    """For its arithmetic, and to read the weights and the cache once in each step of decoding."""
    weights = (workload.layer_weights + workload.head_weights) * workload.element_bytes
    flops, tokens_read = 0.0, 0.0
    for index, prompt in enumerate(task["prompts"]):
        group = lengths[index * SAMPLES : (index + 1) * SAMPLES]
        flops += workload.forward_flops(len(prompt), [*map(float, group)])
        tokens_read += len(prompt) * max(group) + sum(length**2 / 2 for length in group)
    read = weights * max(lengths) + tokens_read * workload.cache_bytes_per_token
    return flops / workload.flops_limit, read / workload.bandwidth_limit


def report_profile(work: str, profile: dict[str, Any]) -> None:
    kernels = sorted(profile["kernels"], key=lambda kernel: -kernel["seconds"])
    seconds, calls = (sum(kernel[key] for kernel in kernels) for key in ("seconds", "calls"))
    what = "kernels on the GPU" if profile["on_device"] else "operators on the host, nested"
    print(f"    profile of {work}: {calls} {what}, {seconds * 1e3:.1f} ms")
    for kernel in kernels[:25]:
        share = kernel["seconds"] / seconds
        print(f"      {share:6.1%} {kernel['calls']:6} x {kernel['name'][:160]}", flush=True)


def run_own(
    workload: Workload, task: Task, graphs: bool = False, profile: bool = False
) -> list[Round]:
    settings = json.dumps(task | {"graphs": graphs, "profile": profile})
    run = subprocess.run([BINARY.with_name("bench-generate"), settings], stdout=subprocess.PIPE)
    if not run.stdout:
        run.check_returncode()
    results, *profiles = map(json.loads, run.stdout.splitlines())
    rounds: list[Round] = results["rounds"]
    seconds = [one["seconds"] for one in rounds]
    computing, reading = zip(
        *(least_seconds(workload, task, one["lengths"]) for one in rounds), strict=True
    )
    print(
        f"  rankherd{' with CUDA graphs' * graphs}: {spread(rates(rounds), '.0f')} tokens/s,"
        f" responses of {statistics.mean(rounds[0]['lengths']):.0f} tokens\n"
        f"    at {ratios(computing, seconds)} of the best rate of products,"
        f" and {ratios(reading, seconds)} of memory's",
        flush=True,
    )
    for found in profiles:
        report_profile(found["work"], found)
    if run.returncode != 0:
        print(f"    profiling failed with exit status {run.returncode}", flush=True)
    return rounds


def report_peer(peer: dict[str, Any], own: list[Round]) -> None:
    print(
        f"  {peer['versions']}: {spread(rates(peer['rounds']), '.0f')} tokens/s;"
        f" rankherd is {ratios(rates(own), rates(peer['rounds']))} times as fast",
        flush=True,
    )


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=["fixed", "ragged"])
    parser.add_argument("--rounds", type=positive, default=3)
    parser.add_argument(
        "--caches",
        nargs="*",
        choices=["dynamic", "static"],
        default=["dynamic", "static"],
        help="those of transformers, for a run each",
    )
    parser.add_argument(
        "--profile", action="store_true", help="list the kernels of generation and of training"
    )
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        workload = Workload(options, Path(folder))
        for name in options.cases:
            print(f"{name}:", flush=True)
            task = task_for(workload, CASES[name], options.rounds)
            on_gpu, text = workload.device == "cuda", json.dumps(task)
            own = run_own(workload, task, graphs=on_gpu, profile=options.profile)
            for cache in options.caches:
                peer = run_peer("transformers_generate.py", text, cache, env=KEEP_FREED_MEMORY)
                report_peer(peer, own)
            if on_gpu:
                eager = run_own(workload, task)
                print(f"    with graphs, it is {ratios(rates(own), rates(eager))} times as fast")
            elif "RANKHERD_LLAMA" in os.environ and not options.shape and CASES[name].ignore_eos:
                report_peer(run_peer("llama_batched.py", text, python="RANKHERD_LLAMA"), own)


if __name__ == "__main__":
    main()
