"""This module answers the driver's messages, as in proto/rankherd/wire/conversation.proto."""

import asyncio
import json
import socket
from collections.abc import Coroutine
from typing import TYPE_CHECKING, Any

from rankherd._conversations.chat import Chat
from rankherd._conversations.draws import Rollout
from rankherd._conversations.episode import Stage
from rankherd._conversations.frames import Frames
from rankherd._conversations.groups import Groups
from rankherd._conversations.redaction import Redactor
from rankherd._conversations.transcript import Limits
from rankherd._conversations.user_hosts import (
    CallFailed,
    Code,
    Description,
    ProcessLost,
    UserHost,
)
from rankherd._hosts.channel import InputError, describe

if TYPE_CHECKING:
    from rankherd._conversations.serving import Serving

_HEARTBEAT_SECONDS = 0.5


def _error_of(error: Exception) -> dict[str, Any]:
    """Returns an Error message for an exception that no episode's failure budget covers."""
    if isinstance(error, InputError):
        return {"kind": "INVALID_JOB", "summary": str(error)}
    if isinstance(error, CallFailed):
        summary = f"while importing the code under `episode`: {error}"
        lacks_package = "ModuleNotFoundError" in summary
        return {
            "kind": "INVALID_JOB",
            "summary": summary,
            "hint": "Set `interpreter` to a Python that has its packages." if lacks_package else "",
            "evidence": {"traceback": error.stack},
        }
    found = describe(error)
    return {
        "kind": "WORKER_CRASHED" if isinstance(error, ProcessLost) else "ACTOR_EXCEPTION",
        "summary": found["raised"],
        "evidence": {"traceback": found["traceback"]},
    }


class _Host:
    """A later driver repeats `load` and `attach`, and gets the answers that the first one got."""

    def __init__(self, frames: Frames) -> None:
        self._frames = frames
        self._attempt = -1
        self._rollout = Rollout(self._send)
        self._tasks: set[asyncio.Task[None]] = set()
        self._redactor = Redactor({})
        self._loaded: asyncio.Task[tuple[Code, Description, list[UserHost]]] | None = None
        self._attached: asyncio.Task[str] | None = None
        self._groups: Groups | None = None
        self._serving: Serving | None = None

    def _send(self, message: dict[str, Any]) -> None:
        self._frames.send({"attempt": self._attempt, **message})

    def spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """Runs `work` as a task. If it raises, the driver fails with that error."""

        async def guarded() -> None:
            try:
                await work
            except Exception as error:
                self._send({"error": _error_of(error)})

        task = asyncio.create_task(guarded())
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        task.add_done_callback(lambda _: work.close())
        return task

    async def beat(self) -> None:
        """Shows the actor that the loop runs, and the driver that the job waits for timed work."""
        while True:
            starts = [task for task in (self._loaded, self._attached) if task is not None]
            is_busy = not all(task.done() for task in starts) or (
                self._groups is not None and self._groups.runs_code and not self._rollout.awaited
            )
            self._frames.send({"attempt": self._attempt} if is_busy else {})
            await asyncio.sleep(_HEARTBEAT_SECONDS)

    def handle(self, message: dict[str, Any]) -> None:
        question = int(message["id"])
        if "output" in message:
            self._rollout.deliver(question, message["output"])
        elif "load_json" in message:
            load = json.loads(message["load_json"])
            self._attempt = load["attempt"]
            self._rollout.change_driver()
            self.spawn(self._load(question, load["code"], load["secrets"]))
        elif "attach_json" in message:
            self.spawn(self._attach(question, json.loads(message["attach_json"])))
        elif self._groups is None:
            return
        elif "start" in message:
            self._groups.start(question, message["start"])
        elif "cancel" in message:
            self._groups.cancel(question)
        elif "forget_before" in message:
            self._groups.forget_before(message["forget_before"])
        else:
            restored = message["forget_after"]
            self._groups.forget_after(restored["step"], int(restored["version"]))

    def _answer(self, question: int, attempt: int, text: str) -> None:
        self._frames.send({"attempt": attempt, "id": question, "answer_json": text})

    async def _load(self, question: int, code: Any, secrets: dict[str, str]) -> None:
        attempt, tools = self._attempt, []
        if code is not None:
            self._redactor = Redactor(secrets)
            self._loaded = _unless_failed(self._loaded) or asyncio.create_task(_start(Code(**code)))
            _, description, _ = await self._loaded
            # The environment whose tools have the most text makes the longest prompts.
            tools = max(description.schemas.values(), key=lambda own: len(json.dumps(own)))
        self._answer(question, attempt, json.dumps(tools) if tools else "")

    async def _attach(self, question: int, settings: dict[str, Any]) -> None:
        attempt = self._attempt
        self._attached = self._attached or asyncio.create_task(self._open(**settings))
        url = await self._attached
        if self._serving is not None:
            self._serving.resume()
        self._answer(question, attempt, json.dumps(url))

    async def _open(self, chat: Any, serving: Any = None, episodes: Any = None) -> str:
        """Returns the base URL of the API, or "" if the job needs none."""
        model = await asyncio.to_thread(Chat, **chat)
        # The HTTP modules are imported late, because they load slowly and tools do not need them.
        if self._loaded is None:
            from rankherd._conversations.serving import Serving

            self._serving = Serving(model, self._rollout, **serving)
            return await self._serving.listen()
        code, description, hosts = await self._loaded
        if any(description.schemas.values()) and not await asyncio.to_thread(lambda: model.parser):
            raise InputError(
                "the model's chat template writes no tool calls in a form that rankherd reads; "
                "name one that does in data.chat_template"
            )
        gate = None
        if code.program:
            from rankherd._conversations.programs import ProgramGate

            gate = await ProgramGate.open(model)
        concurrency = episodes.pop("concurrency")
        stage = Stage(model, self._redactor, code, description, Limits(**episodes), gate)
        self._groups = Groups(stage, hosts, self._rollout, concurrency, self.spawn)
        return gate.url if gate else ""


def _unless_failed(task: asyncio.Task[Any] | None) -> asyncio.Task[Any] | None:
    return None if task and task.done() and task.exception() else task


async def _start(code: Code) -> tuple[Code, Description, list[UserHost]]:
    hosts = [UserHost(code) for _ in range(code.workers)]
    description, *_ = await asyncio.gather(hosts[0].describe(), *(h.process() for h in hosts[1:]))
    assert isinstance(description, Description)
    if not (code.has_rewards or code.program or description.rewarders):
        raise InputError("the job needs a `reward`, since its environment has no get_reward()")
    return code, description, hosts


async def serve(link: socket.socket) -> None:
    """Handles the messages of one driver after another, until the conversation actor has gone."""
    frames = await Frames.over(link)
    host = _Host(frames)
    host.spawn(host.beat())
    async for message in frames:
        host.handle(message)
