"""The time in which Chromium opens many long runs, and the cost of browsing many samples."""

import argparse
import json
import time
from pathlib import Path

import pytest
from browser import chromium
from peer import spread
from product import fetch, temporary_product, wait_for


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=20)
    parser.add_argument("--steps", type=int, default=10_000)
    parser.add_argument("--sample-bytes", type=int, default=10**9)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    with temporary_product() as product, pytest.MonkeyPatch.context() as patch:
        # The lines are those of a real job, with other steps and rewards.
        product.run()
        line, sample = product.metrics()[-1], product.samples()[-1]
        for run in range(options.runs):
            (folder := product.folder / f"runs/{run}").mkdir(parents=True)
            steps = range(1, options.steps + 1)
            lines = [line | {"step": n, "critic/rewards/mean": n * run % 97} for n in steps]
            product.write_rows(folder / "metrics.jsonl", [*lines, {}])
        with (folder / "samples.jsonl").open("w") as file:
            for n in range(options.sample_bytes // len(json.dumps(sample))):
                print(json.dumps(sample | {"step": n // 64, "reward": n % 1009}), file=file)
        server = product.start("dashboard", "runs")
        link, seconds = server.stdout.readline().strip(), []
        with chromium(patch) as browser:
            for _ in range(options.rounds):
                browser.driver.get("about:blank")
                start = time.monotonic()
                browser.driver.get(link)
                wait_for(lambda: len(browser.texts(".overlay canvas")) == 6)
                seconds.append(time.monotonic() - start)
        print(f"{options.runs} runs are drawn on three metrics after {spread(seconds)} s")
        for query in ("step=1000", "order=best", "order=best&skip=100000&limit=200"):
            start = time.monotonic()
            url = f"{link.partition('#')[0]}api/runs/samples?run=runs/{folder.name}&{query}"
            total = json.loads(fetch(url)[1])["total"]
            print(f"  {query}: {total} samples fit, after {time.monotonic() - start:.3f} s")
        peak = Path(f"/proc/{server.pid}/status").read_text().partition("VmHWM:")[2].split()[0]
        print(f"  the server's peak of resident memory: {int(peak) * 1024 / 1e6:.0f} MB")


if __name__ == "__main__":
    main()
