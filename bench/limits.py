"""Prints, as JSON, the best rates that PyTorch reaches on a device.

limits.py DEVICE PRECISION [quick]. With `quick`, the sizes are too small to find them.
"""

import json
import re
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch


def least_seconds(work: Callable[[], torch.Tensor]) -> float:
    taken = []
    for _ in range(12):
        start = time.perf_counter()
        work().flatten()[0].item()  # Waits for a GPU.
        taken.append(time.perf_counter() - start)
    return min(taken)


def main() -> None:
    device, precision, *quick = sys.argv[1:]
    on_gpu = device == "cuda"
    size = 16384 if on_gpu and precision == "bf16" else 8192 if on_gpu else 2048
    elements = 1 << (31 if on_gpu else 28)
    if quick:
        size, elements = 256, 1 << 20
    dtype = torch.bfloat16 if precision == "bf16" else torch.float32
    square = torch.randn(size, size, device=device, dtype=dtype)
    ways = [lambda: square @ square]
    if not on_gpu and precision == "fp32":
        ways.append(
            lambda: torch.ops.mkldnn._linear_pointwise(square, square, None, "none", [], "")
        )
    large = torch.ones(elements, device=device)
    processor = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[0]
    cores = f"{torch.get_num_threads()} cores of {processor}"
    limits = {
        "name": torch.cuda.get_device_name() if on_gpu else cores,
        "flops": 2 * size**3 / min(map(least_seconds, ways)),
        "bytes": large.nbytes / least_seconds(large.sum),
    }
    print(json.dumps(limits))


if __name__ == "__main__":
    main()
