"""One step at ten times the batch, and at ten times the length, beside what arithmetic demands."""

import tempfile
from pathlib import Path

from own_steps import run_steps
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
        same_micro_batches = {"policy": workload.job(BASE, 1).get("policy", {})}
        base = None
        for name, case in SIZES.items():
            # Warming up would count for most in the smallest, and so flatter the others.
            steps = run_steps(workload, workload.job(case, 1 if base else 2) | same_micro_batches)
            step, flops = steps.metrics[-1], steps.forward_flops[-1]
            seconds = step["timing_s/step"]
            base = base or (seconds, flops)
            cached = case.prompts * (step["prompt_length/mean"] + SAMPLES * case.new_tokens)
            print(
                f"{name}: {seconds:.1f} s, {seconds / base[0]:.1f} times as long for"
                f" {flops / base[1]:.1f} times the arithmetic; {steps.peak_bytes / 1e9:.2f} GB,"
                f" with {cached * workload.cache_bytes_per_token / 1e9:.2f} GB of keys and values",
                flush=True,
            )


if __name__ == "__main__":
    main()
