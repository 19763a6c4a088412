"""Time and memory of a GRPO step, in TRL and in rankherd, in turn."""

import json
import statistics
import tempfile
from pathlib import Path
from typing import Any

from own_steps import Steps, run_steps
from peer import KEEP_FREED_MEMORY, ratios, run_peer, spread
from workload import CASES, Workload, parser_for, positive

PASSES = {"gen": 1, "ref": 1, "update_actor": 3, "step": 5}
"""What each timing's arithmetic comes to, in forward passes."""


def report_own(workload: Workload, own: Steps) -> None:
    lengths = statistics.mean(own.column("response_length/mean"))
    print(f"  rankherd: responses of {lengths:.0f} tokens, {own.peak_bytes / 1e9:.2f} GB")
    for name, passes in PASSES.items():
        seconds = own.column(f"timing_s/{name}")
        least = [passes * flops / workload.flops_limit for flops in own.forward_flops]
        print(f"    {name}: {spread(seconds)} s, at {ratios(least, seconds)} of the best rate")
    print(f"    outside the worker's calls: {own.idle_share:.2%} of the last step", flush=True)


def report_trl(trl: dict[str, Any], own: Steps) -> None:
    seconds, lengths = trl["seconds"][1:], trl["lengths"][1:]
    print(
        f"    {spread(seconds)} s a step, responses of {statistics.mean(lengths):.0f} tokens,"
        f" {trl['peak_bytes'] / 1e9:.2f} GB\n"
        f"    rankherd is {ratios(seconds, own.column('timing_s/step'))} times as fast,"
        f" with {own.peak_bytes / trl['peak_bytes']:.2f} times the memory",
        flush=True,
    )


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--steps", type=positive, default=3, help="after one that warms up")
    parser.add_argument(
        "--trl",
        nargs="*",
        type=json.loads,
        metavar="JSON",
        help="settings of GRPOConfig, for a run each; default: the fastest known",
    )
    options = parser.parse_args()
    fastest = {"per_device_train_batch_size": 4 if options.device == "cpu" else 32}
    with tempfile.TemporaryDirectory() as folder:
        workload = Workload(options, Path(folder))
        for name in options.cases:
            print(f"{name}:", flush=True)
            job = workload.job(CASES[name], options.steps + 1)
            own = run_steps(workload, job)
            own = own._replace(metrics=own.metrics[1:], forward_flops=own.forward_flops[1:])
            report_own(workload, own)
            for changes in [{}] if options.trl is None else options.trl:
                settings = json.dumps(fastest | changes)
                trl = run_peer("trl_step.py", json.dumps(job), settings, env=KEEP_FREED_MEMORY)
                print(f"  {trl['versions']} with {settings}:")
                report_trl(trl, own)


if __name__ == "__main__":
    main()
