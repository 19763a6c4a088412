"""Draws each framework's mean reward and its range over the seeds: CURVES.json OUT.png."""

import json
import statistics
import sys
from pathlib import Path

from matplotlib.figure import Figure

if __name__ == "__main__":
    figure = Figure(figsize=(7, 3.5), layout="constrained")
    axes = figure.subplots()
    for name, seeds in json.loads(Path(sys.argv[1]).read_text()).items():
        by_step = list(zip(*seeds, strict=True))
        steps = range(1, len(by_step) + 1)
        axes.plot(steps, [*map(statistics.mean, by_step)], label=name)
        axes.fill_between(steps, [*map(min, by_step)], [*map(max, by_step)], alpha=0.2)
    axes.set(xlabel="step", ylabel="mean reward", ylim=(0, 1.02))
    axes.legend(loc="lower right")
    figure.savefig(sys.argv[2], dpi=100)
