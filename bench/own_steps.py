"""Runs a job for a few steps, and says where their time and memory went."""

import json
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
    """The share of the last step in which the model's worker ran no call."""

    def column(self, name: str) -> list[float]:
        return [step[name] for step in self.metrics]


def _idle_share(trace: Path) -> float:
    """The share of the traced step that none of the worker's spans covers."""
    events = json.loads(trace.read_text())["traceEvents"]
    ids = {event["args"]["name"]: event["pid"] for event in events if event["ph"] == "M"}
    spans = sorted((e["ts"], e["ts"] + e["dur"], e["pid"]) for e in events if e["ph"] == "X")
    busy, covered = 0, spans[0][0]
    for start, end, pid in spans:
        if pid == ids["policy/0"] and end > covered:
            busy, covered = busy + end - max(start, covered), end
    return float(1 - busy / (max(end for _, end, _ in spans) - spans[0][0]))


def run_steps(workload: Workload, job: dict[str, Any]) -> Steps:
    """The job goes on past its steps, so that its processes are there to be measured."""
    count = job["steps"]
    with temporary_product() as product:
        product.job.write_text(json.dumps(job))
        run = product.start_endless_run(f"log.trace_step={count}")
        for _ in range(count - 1):
            assert any(line.startswith("step") for line in run.stdout), run.stderr.read()
        resident = product.peak_bytes()
        trace = product.out / f"trace-{count}.json"
        wait_for(trace.exists)
        metrics = product.metrics()[:count]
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
