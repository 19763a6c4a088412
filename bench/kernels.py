"""Checks each fused GPU kernel against ATen, and times both."""

import argparse
import json
import os

from product import BINARY

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="sizes that only show that it runs")
    task = {"kernels": True, "tiny": parser.parse_args().tiny}
    program = BINARY.with_name("bench-generate")
    os.execv(program, [program, json.dumps(task)])
