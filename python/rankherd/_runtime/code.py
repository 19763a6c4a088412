"""This module imports the file of a Python driver, in the driver and in each of its workers."""

import os
from collections.abc import Callable
from typing import Any, NamedTuple

from rankherd._runtime.native import core


class Code(NamedTuple):
    copies: str
    """The folder with the copies of the job's files."""
    spec: bytes
    """The job's serialized settings."""

    def load(self, target: str | None = None) -> Callable[..., Any]:
        """`target` is the job key `driver`, with its path as this process should read it."""
        # The module below reads this variable when it is imported.
        os.environ["RANKHERD_COPIES"] = self.copies
        from rankherd._hosts.function_import import import_function

        return import_function(target or core().resolve_driver(self.spec, self.copies))
