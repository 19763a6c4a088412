"""This module converts between Python's exceptions and statuses, for bindings/conversions.cc."""

import json

from rankherd._hosts.channel import InputError, summary_of, users_traceback
from rankherd.errors import ActorError, Cancelled, Error, InvalidJob, Timeout


class ImportFailed(Exception):
    """The driver's file could not be imported. The cause of this exception says why."""


def exception_of(code: str, message: str, details_json: str, outcome: bytes) -> Error:
    details = json.loads(details_json)
    kind: type[Error] = {"DEADLINE_EXCEEDED": Timeout, "CANCELLED": Cancelled}.get(code, Error)
    if details.get("culprits") and "exception" in details["evidence"]:
        kind = ActorError
    elif code == "INVALID_ARGUMENT" and not details:
        kind = InvalidJob
    error = kind(message)
    error.details, error._outcome = details, outcome
    return error


class Failure:
    """A Failure describes an exception. Its texts are valid UTF-8, whatever the exception holds."""

    def __init__(self, error: BaseException) -> None:
        self.in_import = isinstance(error, ImportFailed)
        if self.in_import and error.__cause__:
            error = error.__cause__
        self.is_invalid_job = isinstance(error, InputError | InvalidJob)
        self.is_out_of_memory = isinstance(error, MemoryError)
        self.outcome = error._outcome if isinstance(error, Error) else b""
        summary = str(error) if self.is_invalid_job else summary_of(error)
        self.summary = summary.encode(errors="replace")
        self.traceback = users_traceback(error).encode(errors="replace")
        self.type = type(error).__name__.encode()
