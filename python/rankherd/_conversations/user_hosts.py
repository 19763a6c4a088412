"""This module runs the processes that hold the user's tools, environments and programs.

It limits the time of each call, and finds the call that is to blame if a process hangs or dies. The
other side is _hosts/episode_calls.py.
"""

import asyncio
import contextlib
import itertools
import os
import re
import signal
import socket
import sys
import tempfile
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from rankherd._conversations.frames import Frames
from rankherd._hosts.call_runner import ALL_STACKS_SIGNAL, FRAME_PREFIX
from rankherd._hosts.channel import InputError, is_own_file, is_users_file
from rankherd._hosts.process_group import kill_group

_SCRIPT = Path(__file__).resolve().parents[2] / "episode_host.py"
# A process that takes longer to say where a late call is has its interpreter's lock held.
_ANSWER_SECONDS = 4
_FRAME = re.compile(r'^  File "(.*)", line (\d+),? in (.*)\n(?:    .*\n)*', re.MULTILINE)


@dataclass(frozen=True)
class Code:
    """Code holds the job's keys of the same names. The time limits are in seconds."""

    interpreter: str
    tools: list[str]
    environment: str
    program: str
    rewards: list[dict[str, Any]]
    has_rewards: bool
    workers: int
    timeout: float
    import_timeout: float


@dataclass(frozen=True)
class Description:
    """A Description says what the code offers. The first three are by the kind of environment."""

    schemas: dict[str, list[Any]]
    async_tools: dict[str, list[str]]
    rewarders: dict[str, str]
    """The name of each environment's class, if that has get_reward()."""
    graders: dict[str, str]
    """The key of each reward that reads the environments, by its index in Code.rewards."""


class CallFailed(Exception):
    """A call has raised, taken too long, or ended its process.

    `exception` is the name of the exception's class, if the call has raised an ordinary one.
    """

    def __init__(
        self, cause: str, stack: str = "", late: bool = False, exception: str = ""
    ) -> None:
        super().__init__(cause)
        self.stack = stack
        self.late = late
        self.exception = exception


class ProcessLost(Exception):
    """A call's process has ended through no fault of the call.

    `is_explained` says whether another call is known to be at fault.
    """

    def __init__(self, cause: str, is_explained: bool) -> None:
        super().__init__(cause)
        self.is_explained = is_explained


def _calls_in(stack: str) -> set[int]:
    return {int(call) for call in re.findall(rf"in {FRAME_PREFIX}(\d+)", stack)}


def _failure_at(cause: str, stack: str, late: bool) -> CallFailed:
    """Returns a failure that names the user's innermost line, and shows no frame of rankherd's."""
    frames = list(_FRAME.finditer(stack))
    if "most recent call first" in stack:
        frames.reverse()
    start = next((i for i, found in enumerate(frames) if found[3].startswith(FRAME_PREFIX)), 0)
    shown = [found for found in frames[start:] if not is_own_file(found[1])]
    if lines := [found for found in shown if is_users_file(found[1])]:
        cause += f" ({Path(lines[-1][1]).name}:{lines[-1][2]})"
    text = "Stack (most recent call last):\n" + "".join(found[0] for found in shown)
    return CallFailed(cause, text[-16384:] if shown else "", late)


async def _is_done_within(
    answer: asyncio.Future[Any], seconds: float, is_excused: Callable[[], bool] = lambda: False
) -> bool:
    """The time starts anew whenever `is_excused` is true, which is asked at least once a second.

    It is counted in such steps, so that a pause of the whole job takes little of it.
    """
    waited = 0.0
    while waited < seconds and not answer.done():
        step = min(1.0, seconds - waited)
        await asyncio.wait([answer], timeout=step)
        waited = 0.0 if is_excused() else waited + step
    return answer.done()


def _environment() -> dict[str, str]:
    # A program's requests must not go to a proxy, which could not reach this node's loopback.
    direct = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
    hosts = direct if direct == "*" else ",".join(filter(None, [direct, "127.0.0.1"]))
    return {**os.environ, "no_proxy": hosts, "NO_PROXY": hosts}


class UserProcess:
    def __init__(self, process: asyncio.subprocess.Process, frames: Frames, stacks: int) -> None:
        self._process = process
        self._frames = frames
        self._stacks = stacks
        self._ids = itertools.count(1)
        self._answers: dict[int, asyncio.Future[dict[str, Any]]] = {}
        # The ids of the calls that run the user's code.
        self._running: set[int] = set()
        # The late calls, whose replies are only the effect of their interruption.
        self._given_up: set[int] = set()
        self._loss: str | None = None
        self._is_explained = False
        self._inquest = asyncio.Lock()
        self._tasks = [asyncio.create_task(self._read()), asyncio.create_task(self._watch())]

    @classmethod
    async def start(cls, code: Code, describe: bool) -> tuple["UserProcess", Any]:
        """Returns a process that has loaded the code, and with `describe` what that offers."""
        ours, theirs = socket.socketpair()
        with tempfile.TemporaryFile() as file:
            stacks = os.dup(file.fileno())
        descriptors = (theirs.fileno(), stacks)
        with theirs:
            process = await asyncio.create_subprocess_exec(
                *(code.interpreter or sys.executable, "-Bu", str(_SCRIPT), *map(str, descriptors)),
                stdin=asyncio.subprocess.DEVNULL,
                pass_fds=descriptors,
                process_group=0,
                env=_environment(),
            )
        self = cls(process, await Frames.over(ours), stacks)
        keys = ("tools", "environment", "program", "rewards")
        self._frames.send({"code": {key: asdict(code)[key] for key in keys}, "describe": describe})
        answer = self._expect(0)
        self._running.add(0)
        if not await _is_done_within(answer, code.import_timeout):
            stack = await self._dump(process.pid, signal.SIGURG)
            self._end("timeouts.startup has passed", stack, {0}, late=True)
        try:
            return self, self._result_of(await answer)
        except BaseException:
            self._end("it could not load the code", "", set())
            raise
        finally:
            self._running.discard(0)

    @property
    def is_lost(self) -> bool:
        return self._loss is not None

    @property
    def is_busy(self) -> bool:
        return bool(self._running)

    def check(self) -> None:
        if self._loss is not None:
            raise ProcessLost(self._loss, self._is_explained)

    def tell(self, operation: str, **arguments: Any) -> int:
        call = next(self._ids)
        self._frames.send({"id": call, "operation": operation, "arguments": arguments})
        return call

    def _expect(self, call: int) -> asyncio.Future[dict[str, Any]]:
        self._answers[call] = asyncio.get_running_loop().create_future()
        return self._answers[call]

    async def call(
        self,
        operation: str,
        arguments: dict[str, Any],
        seconds: float,
        is_excused: Callable[[], bool] = lambda: False,
    ) -> Any:
        """Returns the result of a call, or raises CallFailed or ProcessLost."""
        self.check()
        call = self.tell(operation, **arguments)
        answer = self._expect(call)
        self._running.add(call)
        try:
            if not await _is_done_within(answer, seconds, is_excused):
                await self._give_up(call, f"no result within {seconds:g}s")
            return self._result_of(answer.result())
        except asyncio.CancelledError:
            self.tell("interrupt", target=call)
            raise
        finally:
            self._running.discard(call)
            self._given_up.discard(call)
            self._answers.pop(call, None)

    @staticmethod
    def _result_of(outcome: dict[str, Any]) -> Any:
        if "result" in outcome:
            return outcome["result"]
        if "refused" in outcome:
            raise InputError(outcome["refused"])
        if "error" in outcome:
            raise outcome["error"]
        kind = re.split(r"[: ]", outcome["raised"])[0]
        exception = "" if kind == "SystemExit" else kind
        raise CallFailed(outcome["raised"], outcome["traceback"], exception=exception)

    async def _give_up(self, call: int, cause: str) -> None:
        """Answers a late call with its failure, or with the loss of a process that it blocks."""
        answer = self._answers[call]
        self._given_up.add(call)
        report = self._expect(self.tell("interrupt", target=call))
        if await _is_done_within(report, _ANSWER_SECONDS) and "result" in report.result():
            found = report.result()["result"]
            if found["blocked"]:
                cause += ", and it blocks the event loop"
                self._end(cause, found["stack"], self._among(found["stack"]) or {call}, late=True)
            elif not answer.done():
                answer.set_result({"error": _failure_at(cause, found["stack"], late=True)})
            return
        async with self._inquest:
            if not self.is_lost:
                stack = await self._stack_of_lock_holder(call)
                cause += ", and it holds Python's global lock"
                self._end(cause, stack, self._among(stack) or {call}, late=True)

    def _among(self, stack: str) -> set[int]:
        return _calls_in(stack) & self._running

    async def _stack_of_lock_holder(self, late_call: int) -> str:
        """Returns the stack of a call whose thread is computing, or else that of the late call."""
        for thread in Path(f"/proc/{self._process.pid}/task").glob("*"):
            with contextlib.suppress(OSError):
                if (thread / "stat").read_text().rpartition(") ")[2].startswith("R"):
                    # A signal for a thread's id is handled by that thread.
                    stack = await self._dump(int(thread.name), signal.SIGURG)
                    if self._among(stack):
                        return stack
        threads = (await self._dump(self._process.pid, ALL_STACKS_SIGNAL)).split("\n\n")
        return next((stack + "\n" for stack in threads if late_call in _calls_in(stack)), "")

    async def _dump(self, thread: int, number: int) -> str:
        with contextlib.suppress(ProcessLookupError):
            os.kill(thread, number)
        await asyncio.sleep(0.2)
        return self._take_dump()

    def _take_dump(self) -> str:
        if self.is_lost:
            return ""
        text = os.pread(self._stacks, 1 << 20, 0).decode(errors="replace")
        os.ftruncate(self._stacks, 0)
        os.lseek(self._stacks, 0, os.SEEK_SET)
        return text

    async def _read(self) -> None:
        async for outcome in self._frames:
            call = outcome["id"]
            if call not in self._given_up and (answer := self._answers.pop(call, None)):
                answer.set_result(outcome)

    async def _watch(self) -> None:
        status = await self._process.wait()
        # The last replies may still be on their way, but a child may hold the socket open.
        await asyncio.wait(self._tasks[:1], timeout=0.2)
        if status >= 0:
            cause = f"its process exited with code {status}"
        else:
            cause = f"its process died of {signal.strsignal(-status)} (signal {-status})"
        stack = self._take_dump()
        culprits = self._among(stack)
        # A SIGKILL comes from outside. After any other end, some running call is to blame.
        if not culprits and status != -signal.SIGKILL:
            culprits = set(self._running)
            if len(culprits) > 1:
                cause += f", and this call was one of {len(culprits)} in it"
        self._end(cause, stack, culprits)

    def _end(self, cause: str, stack: str, culprits: set[int], late: bool = False) -> None:
        """Kills the process with its children, and answers all of its calls."""
        if self.is_lost:
            return
        self._loss, self._is_explained = cause, bool(culprits)
        kill_group(self._process.pid)
        self._frames.close()
        os.close(self._stacks)
        for call, answer in self._answers.items():
            lost = ProcessLost(cause, self._is_explained)
            if not answer.done():
                answer.set_result(
                    {"error": _failure_at(cause, stack, late) if call in culprits else lost}
                )
        self._answers.clear()


class UserHost:
    """A UserHost is one of the job's episode.workers. It starts a new process if one is lost."""

    def __init__(self, code: Code) -> None:
        self._code = code
        self._process: UserProcess | None = None
        self._starting = asyncio.Lock()
        self.episodes = 0
        """The number of episodes that use this host at present."""

    @property
    def is_busy(self) -> bool:
        return self._starting.locked() or (self._process is not None and self._process.is_busy)

    async def describe(self) -> Description:
        self._process, description = await UserProcess.start(self._code, describe=True)
        return Description(**description)

    async def process(self) -> UserProcess:
        async with self._starting:
            if self._process is None or self._process.is_lost:
                self._process, _ = await UserProcess.start(self._code, describe=False)
            return self._process
