"""Asynchronous training beside synchronous training: its speed, or how well it learns."""

import argparse
import json
import shutil
import statistics
import sys

from curves import SEEDS, compare
from peer import ratios, spread
from product import FIXTURES, QUICKSTART, Product, temporary_product

STEPS = 40
ROUNDS = 3
JUDGE = """
import asyncio, random
async def score(source, text, truth):
    await asyncio.sleep(random.Random(text + str(truth)).lognormvariate(-3, 1.2))
    return sum(text.encode()) % 2
"""
"""It stands for a remote judge, whose latency has a median of 50 ms and a long tail."""


def mode(staleness: int) -> list[str]:
    return ["placement=separate", f"rollout.max_staleness={staleness}", "checkpoint.every=0"]


def long_tailed_job(product: Product) -> list[str]:
    """About one token in fifty ends a response, so the lengths are geometric."""
    model = shutil.copytree(FIXTURES / "llama", product.folder / "model")
    (model / "generation_config.json").write_text(json.dumps({"eos_token_id": list(range(2, 8))}))
    return [
        f"model={model}",
        product.python_reward(JUDGE, "concurrency: 1024, timeout: 5m"),
        "data.prompts_per_step=4",
        "grpo={samples_per_prompt: 4, kl_coef: 0}",
        "optimizer.lr=1e-6",
        "rollout.max_new_tokens=512",
        f"steps={STEPS}",
    ]


def timed_steps(staleness: int, seed: int) -> list[dict[str, float]]:
    with temporary_product() as product:
        job = [*long_tailed_job(product), *mode(staleness), f"seed={seed}"]
        product.call("run", product.job, *job, "--out", product.out, patience=600)
        return list(product.metrics())


def compare_speed(bounds: list[int]) -> None:
    runs: dict[int, list[list[dict[str, float]]]] = {bound: [] for bound in (0, *bounds)}
    for seed in range(ROUNDS):
        for bound, found in runs.items():
            found.append(timed_steps(bound, seed))

    def totals(bound: int, metric: str) -> list[float]:
        return [sum(step.get(metric, 0) for step in run) for run in runs[bound]]

    for bound, found in runs.items():
        seconds = {
            name: statistics.median(totals(bound, f"timing_s/{name}"))
            for name in ("gen", "reward", "update_actor")
        }
        print(
            f"max_staleness {bound}: {spread(totals(bound, 'timing_s/step'), '.1f')} s,"
            f" {ratios(totals(0, 'timing_s/step'), totals(bound, 'timing_s/step'))} times as fast\n"
            f"  waited {seconds['gen']:.1f} s for generation, {seconds['reward']:.1f} s for rewards"
            f" and {seconds['update_actor']:.1f} s for training; responses of"
            f" {statistics.mean(totals(bound, 'response_length/mean')) / STEPS:.0f} tokens, the"
            f" longest {max(step['response_length/max'] for run in found for step in run):.0f}"
        )


def quickstart_rewards(staleness: int, seed: int) -> list[float]:
    with temporary_product() as product:
        del product.env["HF_HUB_OFFLINE"]
        job = [*mode(staleness), f"seed={seed}"]
        product.call("run", QUICKSTART, *job, "--out", product.out, patience=3600)
        steps = product.metrics()
    behind = statistics.mean(step.get("training/updates_behind", 0) for step in steps)
    print(f"max_staleness {staleness}, seed {seed}: {behind:.1f} updates behind", flush=True)
    return [step["critic/rewards/mean"] for step in steps]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--staleness", type=int, nargs="+", default=[3])
    parser.add_argument("--quickstart", action="store_true", help="compare reward curves")
    options = parser.parse_args()
    if not options.quickstart:
        return compare_speed(options.staleness)
    curves = {
        f"max_staleness {bound}:": [quickstart_rewards(bound, seed) for seed in SEEDS]
        for bound in (0, *options.staleness)
    }
    sys.exit(0 if compare(curves) else 1)


if __name__ == "__main__":
    main()
