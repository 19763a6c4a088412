"""Host runs a job's Python driver. bindings/driver.cc calls its methods."""

import atexit
import contextlib
import gc
import inspect
import io
from typing import Any

from rankherd._runtime.code import Code
from rankherd._runtime.failures import ImportFailed
from rankherd.errors import InvalidJob
from rankherd.job import Job


def _finish_as_at_exit() -> None:
    """The process may be killed as soon as the job ends, so Python would not get to do this."""
    atexit._run_exitfuncs()
    for file in gc.get_objects():
        if issubclass(type(file), io.IOBase):
            with contextlib.suppress(OSError, ValueError):
                file.flush()


class Host:
    def load(self, target: str, copies: str, spec: bytes) -> None:
        self._code = Code(copies, spec)
        try:
            self._main = self._code.load(target)
        except BaseException as error:
            raise ImportFailed from error
        name = target.rpartition(":")[2]
        if inspect.iscoroutinefunction(self._main) or inspect.isgeneratorfunction(self._main):
            raise InvalidJob(f"driver: {name} must be a plain function, without `async` or `yield`")
        try:
            inspect.signature(self._main).bind(None)
        except TypeError as error:
            raise InvalidJob(f"driver: {name} must take one argument, the job") from error

    def drive(self, native: Any) -> None:
        try:
            self._main(Job(native, self._code))
        except SystemExit as ending:
            if ending.code not in (None, 0):
                raise
        finally:
            _finish_as_at_exit()
