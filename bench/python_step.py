"""A step of the quickstart with the built-in GRPO, and with examples/python/grpo.py, in turn."""

import argparse

from peer import ratios, spread
from product import QUICKSTART, ROOT, temporary_product


def seconds_for_a_step(steps: int, *overrides: str) -> float:
    """The first step warms up, and does not count."""
    with temporary_product() as product:
        del product.env["HF_HUB_OFFLINE"]
        job = [QUICKSTART, f"steps={steps + 1}", "checkpoint.every=0", *overrides]
        product.call("run", *job, "--out", product.out, patience=1800)
        return float(sum(line["timing_s/step"] for line in product.metrics()[1:]) / steps)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, choices=range(1, 21), default=5, metavar="1..20")
    parser.add_argument("--steps", type=int, choices=range(1, 25), default=6, metavar="1..24")
    options = parser.parse_args()
    driver = f"driver={ROOT / 'examples/python/grpo.py'}:main"
    built_in, python = [], []
    for _ in range(options.rounds):
        built_in.append(seconds_for_a_step(options.steps))
        python.append(seconds_for_a_step(options.steps, driver))
    print(f"seconds for a step: built in {spread(built_in)}, in Python {spread(python)}")
    print(f"Python takes {ratios(python, built_in)} times as long")


if __name__ == "__main__":
    main()
