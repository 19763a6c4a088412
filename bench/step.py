"""Time and memory of a GRPO step, in rankherd, plain PyTorch and TRL, in turn."""

import argparse
import json
import statistics
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from own_steps import run_steps
from peer import KEEP_FREED_MEMORY, peers_have, ratios, run_peer, spread
from workload import CASES, Workload, parser_for, positive

PASSES = {"gen": 1, "ref": 1, "update_actor": 3, "step": 5}
"""What each timing's arithmetic comes to, in forward passes."""


class Timed(NamedTuple):
    """One step of one side. Its peak is that of the whole run."""

    seconds: float
    length: float
    peak_bytes: int


def take_own_turn(workload: Workload, job: dict[str, Any], warm_up: int) -> list[dict[str, float]]:
    """Returns each timed step's metrics, with its share of the best rate for each timing."""
    own = run_steps(workload, job)
    print(f"  outside the worker's calls: {own.idle_share:.2%} of the last step", flush=True)
    return [
        step
        | {"peak_bytes": own.peak_bytes}
        | {
            f"share/{name}": passes * flops / step[f"timing_s/{name}"] / workload.flops_limit
            for name, passes in PASSES.items()
        }
        for step, flops in zip(own.metrics, own.forward_flops, strict=True)
    ][warm_up:]


def report_own(steps: list[dict[str, float]]) -> None:
    lengths = statistics.mean(step["response_length/mean"] for step in steps)
    peak = max(step["peak_bytes"] for step in steps)
    print(f"  rankherd: responses of {lengths:.0f} tokens, {peak / 1e9:.2f} GB")
    for name in PASSES:
        print(
            f"    {name}: {spread(step[f'timing_s/{name}'] for step in steps)} s,"
            f" {spread(step[f'share/{name}'] for step in steps)} of the best rate",
            flush=True,
        )


def report_peer(name: str, steps: list[Timed], own: list[dict[str, float]]) -> None:
    seconds, lengths, peaks = zip(*steps, strict=True)
    own_peak = max(step["peak_bytes"] for step in own)
    print(
        f"  {name}:\n    {spread(seconds)} s a step,"
        f" responses of {statistics.mean(lengths):.0f} tokens, {max(peaks) / 1e9:.2f} GB\n"
        f"    rankherd is {ratios(seconds, (step['timing_s/step'] for step in own))} times as fast,"
        f" with {own_peak / max(peaks):.2f} times the memory",
        flush=True,
    )


def take_peers_turns(
    workload: Workload, job: dict[str, Any], options: argparse.Namespace
) -> Iterator[tuple[str, list[Timed]]]:
    def timed(peer: dict[str, Any]) -> list[Timed]:
        steps = zip(peer["seconds"], peer["lengths"], strict=True)
        return [Timed(*step, peer["peak_bytes"]) for step in steps][options.warm_up :]

    if workload.device == "cuda":
        plain = run_peer("pytorch_step.py", json.dumps(job))
        yield plain["versions"], timed(plain)
    if not peers_have("trl"):
        print("  TRL is not installed")
        return
    env = {} if options.plain_malloc else KEEP_FREED_MEMORY
    fastest = {"per_device_train_batch_size": 4 if workload.device == "cpu" else 32}
    known: list[dict[str, Any]] = [{}]
    if workload.precision == "bf16":
        # This one has no fp32 master weights, which rankherd has.
        known.append({"model_init_kwargs": {"dtype": "bfloat16"}})
    for changes in known if options.trl is None else options.trl:
        settings = json.dumps(fastest | changes)
        trl = run_peer("trl_step.py", json.dumps(job), settings, env=env)
        yield f"{trl['versions']} with {settings}", timed(trl)


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=["fixed", "ragged"])
    parser.add_argument("--rounds", type=positive, default=3, help="turns of each side")
    parser.add_argument("--steps", type=positive, default=1, help="timed steps in each turn")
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
    with tempfile.TemporaryDirectory() as folder:
        workload = Workload(options, Path(folder))
        for name in options.cases:
            print(f"{name}:", flush=True)
            job = workload.job(CASES[name], options.warm_up + options.steps)
            own: list[dict[str, float]] = []
            peers: dict[str, list[Timed]] = {}
            for turn in range(options.rounds):
                if turn > 0:
                    workload.measure_limits()
                own += take_own_turn(workload, job, options.warm_up)
                # The figures so far are printed now, so that a peer's failure loses none.
                report_own(own)
                for peer, steps in take_peers_turns(workload, job, options):
                    peers.setdefault(peer, []).extend(steps)
                    report_peer(peer, peers[peer], own)


if __name__ == "__main__":
    main()
