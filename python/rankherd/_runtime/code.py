"""This module imports the file of a Python driver, in the driver and in each of its workers."""

import os
from collections.abc import Callable
from typing import Any, NamedTuple


class Code(NamedTuple):
    target: str
    """The value of the job key `driver`."""
    copies: str
    """The folder with the copies of the job's files."""

    def load(self) -> Callable[..., Any]:
        # The module below reads this variable when it is imported.
        os.environ["RANKHERD_COPIES"] = self.copies
        from rankherd._hosts.function_import import import_function

        return import_function(self.target)
