"""Runs a job for a few steps, and says where their time and memory went."""

import json
import math
import time
from pathlib import Path
from typing import Any, NamedTuple

from product import temporary_product, wait_for
from workload import SAMPLES, Workload


class Steps(NamedTuple):
    """The lists have an item for each step."""

    metrics: list[dict[str, float]]
    forward_flops: list[float]
    peak_bytes: int
    """On the CPU, the sum over all processes of their resident memory. On a GPU, its tensors."""
    idle_share: float
    """Of the time between the last two steps' lines, in which the model's worker ran no call."""

    def column(self, name: str) -> list[float]:
        return [step[name] for step in self.metrics]


def _busy_seconds(trace: Path) -> float:
    """Those of the worker's outermost spans, which are its calls."""
    events = json.loads(trace.read_text())["traceEvents"]
    ids = {event["args"]["name"]: event["pid"] for event in events if event["ph"] == "M"}
    spans = [(e["ts"], -e["dur"]) for e in events if e["ph"] == "X" and e["pid"] == ids["policy/0"]]
    busy, end = 0, 0
    for start, minus_length in sorted(spans):
        if start >= end:
            busy, end = busy - minus_length, start - minus_length
    return busy / 1e6


def run_steps(workload: Workload, job: dict[str, Any]) -> Steps:
    """The job goes on past its steps, so that its processes are there to be measured."""
    count = job["steps"]
    with temporary_product() as product:
        product.job.write_text(json.dumps(job))
        run = product.start_endless_run(f"log.trace_step={count}")
        shown = [time.perf_counter()]
        for _ in range(count - 1):
            assert any(line.startswith("step") for line in run.stdout), run.stderr.read()
            shown.append(time.perf_counter())
        resident = product.peak_bytes()
        trace = product.out / f"trace-{count}.json"
        wait_for(trace.exists)
        metrics = product.metrics()[:count]
        idle_share = 1 - _busy_seconds(trace) / (shown[-1] - shown[-2]) if count > 1 else math.nan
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
