"""Runs a job for a few steps, and says where their time and memory went."""

import contextlib
import json
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

from product import Product, read_lines, wait_for
from workload import SAMPLES, Workload


class Steps(NamedTuple):
    """The lists have an item for each step."""

    metrics: list[dict[str, float]]
    forward_flops: list[float]
    peak_bytes: int
    """On the CPU, the sum over all processes of their resident memory. On a GPU, its tensors."""
    idle_share: float
    """Of the last step, in which the model's worker ran no call."""

    def column(self, name: str) -> list[float]:
        return [step[name] for step in self.metrics]


def _idle_share(trace: Path) -> float:
    """From the driver's first span to the end of the worker's last, which commits the step."""
    events = json.loads(trace.read_text())["traceEvents"]
    ids = {event["args"]["name"]: event["pid"] for event in events if event["ph"] == "M"}
    spans = sorted((event for event in events if event["ph"] == "X"), key=lambda span: span["ts"])
    busy, end = 0, 0
    for span in spans:
        if span["pid"] == ids["policy/0"] and span["ts"] >= end:
            busy, end = busy + span["dur"], span["ts"] + span["dur"]
    return float(1 - busy / (end - spans[0]["ts"]))


def run_steps(workload: Workload, job: dict[str, Any]) -> Steps:
    """The job goes on past its steps, so that its processes are there to be measured."""
    count = job["steps"]
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.closing(Product(Path(folder))) as product,
    ):
        product.job.write_text(json.dumps(job))
        run = product.start_endless_run(f"log.trace_step={count}")
        for _ in range(count - 1):
            assert any(line.startswith("step") for line in run.stdout), run.stderr.read()
        resident = product.peak_bytes()
        trace = product.out / f"trace-{count}.json"
        wait_for(trace.exists)
        metrics = read_lines(product.out / "metrics.jsonl")[:count]
        idle_share = _idle_share(trace)
    flops = [
        job["data"]["prompts_per_step"]
        * workload.forward_flops(
            step["prompt_length/mean"], [step["response_length/mean"]] * SAMPLES
        )
        for step in metrics
    ]
    tensors = max(v for step in metrics for k, v in step.items() if k.startswith("perf/memory_gb"))
    peak = resident if workload.device == "cpu" else int(tensors * (1 << 30))
    return Steps(metrics, flops, peak, idle_share)
