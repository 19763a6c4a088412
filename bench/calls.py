"""The cost of actor calls and of starting actors, in Ray and in rankherd, in turn."""

import argparse
import json

from peer import ratios, run_peer, spread
from product import BINARY, temporary_product

RATES = {
    "one_at_a_time": "calls a second, one at a time",
    "pipelined": "calls a second, 1,000 in flight",
    "fan_out": "calls to 16 actors a second",
}
TIMES = {
    "first_call": "seconds from starting a cluster to a first reply",
    "start_many": "seconds to start 16 actors and call each",
}


def run_own() -> dict[str, float]:
    with temporary_product() as product:
        product.finish(product.start(product.folder, program=BINARY.with_name("bench-echo")))
        return dict(json.loads((product.folder / "figures.json").read_text()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, choices=range(1, 21), default=5, metavar="1..20")
    rounds = [(run_peer("ray_calls.py"), run_own()) for _ in range(parser.parse_args().rounds)]
    for key, title in (RATES | TIMES).items():
        theirs, ours = ([pair[side][key] for pair in rounds] for side in (0, 1))
        form = ",.0f" if key in RATES else ".2f"
        print(
            f"{title}:\n  {rounds[0][0]['versions']} {spread(theirs, form)},"
            f" rankherd {spread(ours, form)}:"
            f" {ratios(ours, theirs) if key in RATES else ratios(theirs, ours)} times as fast"
        )


if __name__ == "__main__":
    main()
