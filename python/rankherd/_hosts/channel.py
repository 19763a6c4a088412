"""This module answers requests from the parent process, whose side is runtime/python_process.h.

Each message is a JSON object, preceded by its length as four little-endian bytes. A request is
answered by any number of `progress` messages and then by one of `result`, `refused` and `raised`.
This module needs only the standard library.
"""

import faulthandler
import json
import os
import resource
import signal
import socket
import struct
import traceback
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any

LENGTH = struct.Struct("<I")
_LINK_FD = 3
_STACK_FD = 4
_OUR_FOLDER = Path(__file__).resolve().parents[2]
_LIBRARY = os.path.dirname(os.__file__)


class InputError(Exception):
    """This error means that the user's input is at fault. Its message says where and what to do."""


def is_own_file(path: str) -> bool:
    return _OUR_FOLDER in Path(path).resolve().parents


def is_users_file(path: str) -> bool:
    return not (path.startswith(("<", _LIBRARY)) or "-packages/" in path or is_own_file(path))


def users_traceback(error: BaseException) -> str:
    """Returns the traceback without rankherd's own frames that lead to the user's code."""
    frames = error.__traceback__
    while frames and frames.tb_next and is_own_file(frames.tb_frame.f_code.co_filename):
        frames = frames.tb_next
    return "".join(traceback.format_exception(type(error), error, frames))[-16384:]


def summary_of(error: BaseException) -> str:
    """Returns one line with the exception and the innermost line of the user's that led to it."""
    summary = f"{type(error).__name__}: {error}".strip().partition("\n")[0][:1500].removesuffix(":")
    for step in reversed(traceback.extract_tb(error.__traceback__)):
        if is_users_file(step.filename):
            return f"{summary} ({Path(step.filename).name}:{step.lineno})"
    return summary


def describe(error: BaseException) -> dict[str, Any]:
    """Returns an exception as the `raised` message that PythonProcess::FailureIn reads."""
    return {
        "raised": f"{type(error).__name__}: {error}"[:2000],
        "traceback": users_traceback(error),
        "out_of_memory": isinstance(error, MemoryError),
    }


def _ignore_stop_signals() -> None:
    """Ignores the signals that ask a job to save and stop.

    A cluster scheduler sends them to every process of a job, and this process must keep working
    during the save. Forked children get the default handlers back.
    """

    def handle_with(handler: Any) -> None:
        for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU):
            signal.signal(number, handler)

    handle_with(lambda *_: None)
    os.register_at_fork(after_in_child=lambda: handle_with(signal.SIG_DFL))


def connect(link: int = _LINK_FD, stacks: int = _STACK_FD) -> socket.socket:
    """Returns the socket to the parent, and lets the parent see this process's stack traces."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent decides when this process ends.
    _ignore_stop_signals()
    os.set_inheritable(link, False)
    os.set_inheritable(stacks, False)
    faulthandler.enable(stacks, all_threads=False)
    faulthandler.register(signal.SIGUSR2, stacks, all_threads=False, chain=True)
    faulthandler.register(signal.SIGURG, stacks, all_threads=False)
    return socket.socket(fileno=link)


def frame(message: Mapping[str, Any]) -> bytes:
    data = json.dumps(message, ensure_ascii=False).encode(errors="replace")
    return LENGTH.pack(len(data)) + data


def read_frames(stream: IO[bytes]) -> Iterator[Any]:
    while header := stream.read(LENGTH.size):
        yield json.loads(stream.read(*LENGTH.unpack(header)))


def allow_many_files() -> None:
    """Raises the limit on open files, since each of thousands of episodes may hold a socket."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


class Channel:
    def __init__(self) -> None:
        self._socket = connect()

    def progress(self, line: str) -> None:
        self._send({"progress": line})

    def serve(self, operations: Mapping[str, Callable[..., Any]]) -> None:
        """Runs requests on this thread until the parent closes the connection."""
        try:
            self._answer_all(operations)
        except ConnectionError:
            # The parent was killed. This process exits silently, because a traceback in the shared
            # log would be mistaken for the cause of the parent's death.
            os._exit(1)

    def _answer_all(self, operations: Mapping[str, Callable[..., Any]]) -> None:
        for request in read_frames(self._socket.makefile("rb")):
            try:
                reply = {"result": operations[request["operation"]](**request["arguments"])}
            except InputError as error:
                reply = {"refused": str(error)}
            except BaseException as error:  # This also catches a reward that calls sys.exit().
                reply = describe(error)
            self._send(reply)

    def _send(self, message: Mapping[str, Any]) -> None:
        self._socket.sendall(frame(message))
