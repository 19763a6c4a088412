"""Runs examples/calculator, and gives its accuracy before RL, after, and without results."""

import time
from typing import Any

from peer import fetch_model
from product import REAL_MODEL, ROOT, read_lines, temporary_product

EXAMPLE = ROOT / "examples/calculator"


def main() -> None:
    model = fetch_model(REAL_MODEL)
    with temporary_product() as product:

        def run(file: str, out: str, *overrides: str) -> Any:
            """Returns the last step's metrics."""
            start = time.monotonic()
            product.call("run", EXAMPLE / file, *overrides, "--out", out, patience=3600)
            print(f"{out}: {time.monotonic() - start:.0f} s", flush=True)
            return read_lines(product.folder / out / "metrics.jsonl")[-1]

        def report(metrics: dict[str, float]) -> None:
            accuracy = metrics["val-core/held_out/reward/mean@1"]
            calls = metrics["val-aux/held_out/tool_calls/mean@1"]
            print(f"  held-out accuracy {accuracy:.2f}, with {calls:.2f} calls in an episode")

        only_validate = ["steps=1", "optimizer.lr=0", "data.prompts_per_step=1"]
        run("warm_up.yaml", "warm-up", f"model={model}")
        report(run("job.yaml", "before", "model=warm-up/model", *only_validate))
        report(run("job.yaml", "trained", "model=warm-up/model"))
        withheld = "env.WITHHOLD_RESULTS=1"
        report(run("job.yaml", "withheld", "model=trained/model", withheld, *only_validate))


if __name__ == "__main__":
    main()
