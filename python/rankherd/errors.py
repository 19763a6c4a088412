"""This module defines the exceptions that rankherd raises."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any


class Error(Exception):
    """An operation of rankherd has failed. If the driver does not catch this, the job fails."""

    details: Mapping[str, Any] = MappingProxyType({})
    """The error as a line of errors.jsonl would have it, if it has that form."""
    _outcome = b""

    @property
    def culprits(self) -> list[tuple[str, int]]:
        """The name and the rank of each actor at fault."""
        return [(actor["role"], actor["rank"]) for actor in self.details.get("culprits", [])]


class ActorError(Error):
    """An actor's method has raised an exception."""

    @property
    def exception(self) -> str:
        """The name of the exception's class, such as "ValueError"."""
        return str(self.details.get("evidence", {}).get("exception", ""))

    @property
    def traceback(self) -> str:
        """The traceback in the actor's process."""
        return str(self.details.get("evidence", {}).get("traceback", ""))


class Timeout(Error, TimeoutError):
    """A wait has run out of time, or a call has missed its deadline."""


class Cancelled(Error):
    """The call was cancelled, or the job has been asked to stop."""


class InvalidJob(Error):
    """The job's settings are at fault. A driver may raise this too, and `run` then exits with 2."""
