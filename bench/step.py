"""Time and memory of a GRPO step, in rankherd, plain PyTorch and TRL, in turn."""

import json
import statistics
import tempfile
from pathlib import Path
from typing import Any

from own_steps import Steps, run_steps
from peer import KEEP_FREED_MEMORY, peers_have, ratios, run_peer, spread
from workload import CASES, Workload, parser_for, positive

PASSES = {"gen": 1, "ref": 1, "update_actor": 3, "step": 5}
"""What each timing's arithmetic comes to, in forward passes."""


def report_own(workload: Workload, own: Steps) -> None:
    lengths = statistics.mean(own.column("response_length/mean"))
    print(f"  rankherd: responses of {lengths:.0f} tokens, {own.peak_bytes / 1e9:.2f} GB")
    for name, passes in PASSES.items():
        seconds = own.column(f"timing_s/{name}")
        rates = [passes * f / s for f, s in zip(own.forward_flops, seconds, strict=True)]
        print(
            f"    {name}: {spread(seconds)} s, at {statistics.median(rates) / 1e9:.0f} GFLOP/s,"
            f" {spread(rate / workload.flops_limit for rate in rates)} of the best rate"
        )
    print(f"    outside the worker's calls: {own.idle_share:.2%} of the last step", flush=True)


def report_peer(peer: dict[str, Any], own: Steps) -> None:
    seconds, lengths = (peer[key][-len(own.metrics) :] for key in ("seconds", "lengths"))
    print(
        f"    {spread(seconds)} s a step, responses of {statistics.mean(lengths):.0f} tokens,"
        f" {peer['peak_bytes'] / 1e9:.2f} GB\n"
        f"    rankherd is {ratios(seconds, own.column('timing_s/step'))} times as fast,"
        f" with {own.peak_bytes / peer['peak_bytes']:.2f} times the memory",
        flush=True,
    )


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=["fixed", "ragged"])
    parser.add_argument("--steps", type=positive, default=3)
    parser.add_argument("--warm-up", type=int, choices=[0, 1], default=1, help="steps before those")
    parser.add_argument(
        "--trl",
        nargs="*",
        type=json.loads,
        metavar="JSON",
        help="settings of GRPOConfig, for a run each; default: the fastest known",
    )
    parser.add_argument(
        "--plain-malloc", action="store_true", help="for TRL: slower, with less memory"
    )
    options = parser.parse_args()
    env = {} if options.plain_malloc else KEEP_FREED_MEMORY
    fastest = {"per_device_train_batch_size": 4 if options.device == "cpu" else 32}
    with tempfile.TemporaryDirectory() as folder:
        workload = Workload(options, Path(folder))
        known: list[dict[str, Any]] = [{}]
        if workload.precision == "bf16":
            # With no fp32 master weights, which rankherd has.
            known.append({"model_init_kwargs": {"dtype": "bfloat16"}})
        for name in options.cases:
            print(f"{name}:", flush=True)
            job = workload.job(CASES[name], options.warm_up + options.steps)
            own = run_steps(workload, job)
            timed = slice(options.warm_up, None)
            own = own._replace(metrics=own.metrics[timed], forward_flops=own.forward_flops[timed])
            report_own(workload, own)
            if workload.device == "cuda":
                plain = run_peer("pytorch_step.py", json.dumps(job))
                print(f"  {plain['versions']}:")
                report_peer(plain, own)
            if not peers_have("trl"):
                print("  TRL is not installed")
                continue
            for changes in known if options.trl is None else options.trl:
                settings = json.dumps(fastest | changes)
                trl = run_peer("trl_step.py", json.dumps(job), settings, env=env)
                print(f"  {trl['versions']} with {settings}:")
                report_peer(trl, own)


if __name__ == "__main__":
    main()
