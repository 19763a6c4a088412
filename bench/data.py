"""Time and memory from `rankherd run` to the first step, on a million rows in verl's schema."""

import argparse
import csv
import json
import random
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow
import pyarrow.parquet
from product import temporary_product

WORDS = ["Ann", "buys", "12", "apples", "and", "sells", "half", "of", "them", "for", "$3", "each."]
BATCH = 10000
Rows = list[dict[str, Any]]


def batches(count: int) -> Iterator[Rows]:
    """A question has about 240 characters, as in GSM8K."""
    dice = random.Random(0)
    for first in range(0, count, BATCH):
        yield [
            {
                "data_source": "sums",
                "prompt": [{"role": "user", "content": " ".join(dice.choices(WORDS, k=52))}],
                "reward_model": {"style": "rule", "ground_truth": str(index % 977)},
                "extra_info": {"split": "train", "index": index},
            }
            for index in range(first, min(count, first + BATCH))
        ]


def write(path: Path, count: int) -> None:
    if path.suffix == ".parquet":
        tables = map(pyarrow.Table.from_pylist, batches(count))
        pyarrow.parquet.write_table(pyarrow.concat_tables(tables), path)
        return
    rows = (row for batch in batches(count) for row in batch)
    with path.open("w") as file:
        if path.suffix == ".csv":
            cells = ((r["prompt"][0]["content"], r["reward_model"]["ground_truth"]) for r in rows)
            csv.writer(file).writerows([("prompt", "answer"), *cells])
        elif path.suffix == ".json":
            file.write("[" + ",\n".join(map(json.dumps, rows)) + "]")
        else:
            file.writelines(json.dumps(row) + "\n" for row in rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    count = parser.parse_args().rows
    for suffix in ("parquet", "jsonl", "json", "csv"):
        with temporary_product() as product:
            data = product.folder / f"rows.{suffix}"
            write(data, count)
            start = time.monotonic()
            product.start_endless_run(f"data.train={data}", "reward=[{builtin: gsm8k}]")
            seconds = time.monotonic() - start
            peak = product.peak_bytes()
            print(f"{suffix}: {seconds:.1f} s, {peak / 1e9:.2f} GB in all processes together")


if __name__ == "__main__":
    main()
