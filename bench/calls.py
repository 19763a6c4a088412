"""The cost of actor calls and of starting actors, in Ray and rankherd in turn."""

import argparse
import json

from peer import ratios, run_peer, spread
from product import BINARY, ROOT, temporary_product

RATES = {
    "one_at_a_time": "calls a second, one at a time",
    "pipelined": "calls a second, 1,000 in flight",
    "fan_out": "calls to 16 actors a second",
    "array": "arrays of 100 MB passed and summed a second",
}
TIMES = {
    "first_call": "seconds from starting a cluster to a first reply",
    "start_many": "seconds to start 16 actors and call each",
}


def run_own() -> dict[str, float]:
    with temporary_product() as product:
        product.finish(product.start(product.folder, program=BINARY.with_name("bench-echo")))
        return dict(json.loads((product.folder / "figures.json").read_text()))


def run_own_in_python() -> dict[str, float]:
    driver = f"{ROOT / 'bench/peers/rankherd_calls.py'}:main"
    with temporary_product() as product:
        product.job.write_text(json.dumps({"driver": driver, "workers": [{"name": "echo"}]}))
        product.run("device=cpu")
        return dict(json.loads((product.out / "figures.json").read_text()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, choices=range(1, 21), default=5, metavar="1..20")
    count = parser.parse_args().rounds
    rounds = [(run_peer("ray_calls.py"), run_own(), run_own_in_python()) for _ in range(count)]
    for key, title in (RATES | TIMES).items():
        theirs = [sides[0][key] for sides in rounds]
        form = ",.0f" if key in RATES else ".2f"
        print(f"{title}:\n  {rounds[0][0]['versions']} {spread(theirs, form)}")
        for side, language in ((1, "C++"), (2, "Python")):
            if ours := [sides[side][key] for sides in rounds if key in sides[side]]:
                speed = ratios(ours, theirs) if key in RATES else ratios(theirs, ours)
                print(f"  rankherd in {language} {spread(ours, form)}: {speed} times as fast")


if __name__ == "__main__":
    main()
