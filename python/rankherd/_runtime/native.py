"""This module loads rankherd's extension modules. Only python/job_host.py puts them on the path."""

import functools
import importlib
import importlib.util
import sys
from typing import Any

from rankherd.errors import InvalidJob


def is_in_job() -> bool:
    return "rankherd._core" in sys.modules


@functools.cache
def core() -> Any:
    return importlib.import_module("rankherd._core")


@functools.cache
def collectives() -> Any:
    """Loads the collectives, which use LibTorch. A process can hold only one copy of that."""
    if importlib.util.find_spec("torch"):
        import torch

        needed = core().TORCH_VERSION
        if not torch.__version__.startswith(f"{needed}."):
            raise InvalidJob(
                f"this rankherd's collectives need PyTorch {needed} or none, and {sys.executable} "
                f"has {torch.__version__}; install that version there, or choose another "
                "`interpreter`"
            )
    return importlib.import_module("rankherd._collectives")
