"""One step at ten times the batch, and at ten times the length, beside what it demands.

A step's demand is the time for its arithmetic and for decoding's reads of the KV cache, each at the
machine's best rate.
"""

import tempfile
from pathlib import Path

from own_steps import run_steps
from step import PASSES
from workload import CASES, SAMPLES, Workload, parser_for

BASE = CASES["fixed"]
SIZES = {
    "the fixed case": BASE,
    "ten times the batch": BASE._replace(prompts=10 * BASE.prompts),
    "ten times the length": BASE._replace(new_tokens=10 * BASE.new_tokens),
}


def main() -> None:
    options = parser_for(__doc__).parse_args()
    with tempfile.TemporaryDirectory() as folder:
        workload = Workload(options, Path(folder))
        base = None
        for name, case in SIZES.items():
            # Warming up would count for most in the smallest, and so flatter the others.
            steps = run_steps(workload, workload.job(case, 1 if base else 2))
            step, flops = steps.metrics[-1], steps.forward_flops[-1]
            seconds = step["timing_s/step"]
            prompt, length = step["prompt_length/mean"], case.new_tokens
            cached = case.prompts * (prompt + SAMPLES * length)
            tokens_read = case.prompts * length * (prompt + SAMPLES * length / 2)
            reading = tokens_read * workload.cache_bytes_per_token / workload.bandwidth_limit
            demand = PASSES["step"] * flops / workload.flops_limit + reading
            base = base or (seconds, demand)
            print(
                f"{name}: {seconds:.1f} s, {seconds / base[0]:.1f} times as long for"
                f" {demand / base[1]:.1f} times the demand, and {seconds / demand:.2f} times what"
                f" it demands; {steps.peak_bytes / 1e9:.2f} GB,"
                f" with {cached * workload.cache_bytes_per_token / 1e9:.2f} GB of keys and values",
                flush=True,
            )


if __name__ == "__main__":
    main()
