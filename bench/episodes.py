"""The time and the memory for many episodes at once, each with three tool calls of 1 s."""

import argparse

from agent_jobs import TOOLS, write_agent_job
from peer import spread
from product import temporary_product, wait_for

SAMPLES = 8


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--episodes", type=int, default=1000)
    parser.add_argument("--steps", type=int, default=3)
    options = parser.parse_args()
    with temporary_product() as product:
        questions = ["Wait thrice."] * (options.episodes // SAMPLES)
        write_agent_job(product, questions, {"tools": [f"{TOOLS}:wait"]}, log={})
        product.start_endless_run(f"grpo.samples_per_prompt={SAMPLES}")
        wait_for(lambda: len(product.metrics()) >= options.steps)
        peak, steps = product.peak_bytes(), product.metrics()[: options.steps]
    calls = spread(step["episode/tool_calls/mean"] for step in steps)
    print(f"{len(questions) * SAMPLES} episodes with {calls} tool calls each")
    print(f"  all episodes of a step: {spread(step['timing_s/gen'] for step in steps)} s")
    print(f"  the whole step: {spread(step['timing_s/step'] for step in steps)} s")
    print(f"  the sum of each process's peak of resident memory: {peak / 1e9:.2f} GB")


if __name__ == "__main__":
    main()
