"""Reward curves of rankherd and TRL on the quickstart's task, from the same data and reward."""

import argparse
import json
import statistics
import sys
from pathlib import Path

from peer import fetch_model, run_peer
from product import QUICKSTART, REAL_MODEL, ROOT, read_lines, temporary_product

SEEDS = (0, 1, 2)
WINDOW = 5
"""Steps that are averaged before they are compared, since one step has only four prompts."""
Curve = list[float]


def write_data(path: Path) -> None:
    """As conversations, which both frameworks put through the chat template."""
    rows = read_lines(ROOT / "examples/data/addition.jsonl")
    rows = [{**row, "prompt": [{"role": "user", "content": row["prompt"]}]} for row in rows]
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def trl_curve(data: Path, seed: int) -> Curve:
    """Kept beside the data, since each takes ten minutes."""
    kept = data.with_name(f"trl-{seed}.json")
    if not kept.exists():
        fetch_model(REAL_MODEL)
        trl = run_peer("trl_quickstart.py", QUICKSTART, data, seed)
        kept.write_text(json.dumps(trl["rewards"]))
    return list(json.loads(kept.read_text()))


def own_curve(data: Path, seed: int) -> Curve:
    reward = f"reward=[{{python: '{ROOT}/examples/trl_rewards.py:correct'}}]"
    settings = [f"data.train={data}", reward, f"seed={seed}", "checkpoint.every=0"]
    with temporary_product() as product:
        del product.env["HF_HUB_OFFLINE"]
        product.call("run", QUICKSTART, *settings, "--out", product.out, patience=3600)
        return [step["critic/rewards/mean"] for step in product.metrics()]


def compare(curves: dict[str, list[Curve]]) -> bool:
    """Prints each window's mean and range over the seeds. True if the ranges always overlap."""
    agree = True
    for first in range(0, min(len(seeds[0]) for seeds in curves.values()), WINDOW):
        means = {
            name: [statistics.mean(curve[first : first + WINDOW]) for curve in seeds]
            for name, seeds in curves.items()
        }
        overlap = max(map(min, means.values())) <= min(map(max, means.values()))
        agree = agree and overlap
        cells = [
            f"{name} {statistics.mean(m):.2f} ({min(m):.2f} to {max(m):.2f})"
            for name, m in means.items()
        ]
        print(f"steps {first + 1}-{first + WINDOW}:", ", ".join(cells), "" if overlap else "APART")
    return agree


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=ROOT / "runs/curves")
    folder = parser.parse_args().out.resolve()
    folder.mkdir(parents=True, exist_ok=True)
    data = folder / "conversations.jsonl"
    write_data(data)
    curves = {
        "TRL": [trl_curve(data, seed) for seed in SEEDS],
        "rankherd": [own_curve(data, seed) for seed in SEEDS],
    }
    (folder / "curves.json").write_text(json.dumps(curves))
    run_peer("plot_curves.py", folder / "curves.json", folder / "curves.png")
    print("the plot is", folder / "curves.png")
    sys.exit(0 if compare(curves) else 1)


if __name__ == "__main__":
    main()
