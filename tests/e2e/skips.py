"""The reasons for which a test may be skipped in CI, where any other skip is a failure."""

import os

EXPECTED = {
    "needs a GPU",
    "the NCCL conformance suite needs a GPU",
    "needs tests/with-simulated-gpus",
    "needs RANKHERD_GSM8K",
    "needs avx2",
    "needs avx512",
    "a CPU has no such product",
    "BLAS does not promise that",
}


def is_forbidden(reason):
    return "RANKHERD_STRICT_SKIPS" in os.environ and reason not in EXPECTED
