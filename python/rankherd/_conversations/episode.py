"""This module plays one episode: a loop of replies and tool calls, or a run of a program."""

import asyncio
import base64
import io
import itertools
import json
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from PIL import Image

from rankherd._conversations.chat import Chat, Dialogue, ImagePart, Picture, TooLong
from rankherd._conversations.draws import Refusal, Requester, Sampling
from rankherd._conversations.redaction import Redactor
from rankherd._conversations.tool_calls import Message, with_reasoning_apart
from rankherd._conversations.transcript import Limits, Transcript, Turn
from rankherd._conversations.user_hosts import (
    CallFailed,
    Code,
    Description,
    ProcessLost,
    UserHost,
    UserProcess,
)
from rankherd._data.columns import Messages
from rankherd._hosts.channel import InputError

if TYPE_CHECKING:
    from rankherd._conversations.programs import ProgramGate

_ids = itertools.count(1)


@dataclass(frozen=True)
class Stage:
    """A Stage is what all episodes of a job share."""

    chat: Chat
    redactor: Redactor
    code: Code
    description: Description
    limits: Limits
    gate: "ProgramGate | None"


@dataclass(frozen=True)
class Task:
    """A Task is what the episodes of one prompt share. `context` is as in a ScoreRequest."""

    row: int
    context: str
    pictures: list[Picture]
    sampling: Sampling
    requester: Requester
    host: UserHost


@dataclass(frozen=True)
class Failure:
    what: str
    """What has failed, such as "the tool multiply"."""
    turn: int
    cause: CallFailed


class Losses:
    """Losses decides whether work is repeated after its process has been lost."""

    def __init__(self) -> None:
        self._has_been_forgiven = False

    def forgive(self, loss: ProcessLost) -> None:
        """Raises CallFailed at the second loss that no other call explains."""
        if not loss.is_explained and self._has_been_forgiven:
            raise CallFailed(f"{loss}, for the second time; it may be short of memory") from loss
        self._has_been_forgiven |= not loss.is_explained


def _as_parts(content: str | list[Any]) -> list[Any]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _data_url(picture: Picture, token_side: int) -> str:
    size = (picture.columns * token_side, picture.rows * token_side)
    file = io.BytesIO()
    Image.frombytes("RGB", size, base64.b64decode(picture.pixels)).save(file, "PNG")
    return "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()


class Episode:
    """An Episode is one attempt. If its state is lost with its process, a new one is made."""

    def __init__(self, stage: Stage, task: Task, seed: int, losses: Losses) -> None:
        self._stage = stage
        self._task = task
        self._losses = losses
        self.id = next(_ids)
        self.transcript = Transcript(
            stage.chat, stage.limits, task.sampling, seed, stage.redactor, task.context
        )
        self.process: UserProcess | None = None
        self.tool_calls = 0
        self.tool_errors = 0
        self.reward: float | None = None
        self.reward_name = ""
        self.failure: Failure | None = None
        self.is_over = False
        self._doing = "the episode"

    async def play(self) -> None:
        """Plays to the end or to a failure. It is not over if it has to be played again."""
        try:
            try:
                self.process = await self._task.host.process()
                await (self._run_program() if self._stage.gate else self._converse())
            except ProcessLost as loss:
                return self._losses.forgive(loss)
        except CallFailed as cause:
            self.failure = Failure(self._doing, self.transcript.begun, cause)
        except (InputError, Refusal, TooLong) as error:
            cause_text = str(error) or "its images have too many tokens"
            self.failure = Failure(self._doing, self.transcript.begun, CallFailed(cause_text))
        self.is_over = True

    def release(self, is_sound: bool = True) -> None:
        if self.process is not None:
            reusable = is_sound and self.is_over and self.failure is None
            self.process.tell("release", episode=self.id, reusable=reusable)
            self.process = None

    async def _call(self, what: str, operation: str, **arguments: Any) -> Any:
        assert self.process is not None
        try:
            return await self.process.call(
                operation, {"episode": self.id, **arguments}, self._stage.code.timeout
            )
        except (CallFailed, ProcessLost):
            self._doing = what
            raise

    def _row(self) -> tuple[dict[str, Any], Messages]:
        """Returns the data's row, and the messages with which the episode begins."""
        context = json.loads(self._task.context)
        prompt = context.get("truncated_prompt", context["prompt"])
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        return context["columns"] | {"prompt": prompt}, messages

    def _with_pictures(self, messages: Messages) -> Messages:
        pictures, images = iter(self._task.pictures), self._stage.chat.images
        if images is None or not self._task.pictures:
            return messages
        messages = images.in_messages(messages, len(self._task.pictures))
        for message in messages:
            if isinstance(parts := message.get("content"), list):
                parts[:] = [ImagePart(next(pictures)) if p["type"] == "image" else p for p in parts]
        return messages

    def _content_of(self, content: Any) -> str | list[Any]:
        return self._stage.chat.content_of(content, self._stage.limits.context_tokens)

    async def _reset(self, row: dict[str, Any], messages: Messages) -> str:
        """Resets an environment, adds what it says to `messages`, and returns its kind."""
        kinds = self._stage.description.schemas
        kind = "" if "" in kinds else str(row.pop("environment", None))
        if kind not in kinds:
            raise InputError(f"its column `environment` must be one of {', '.join(kinds)}")
        seen = await self._call("the environment's reset", "reset", kind=kind, row=row)
        if seen is not None:
            before, more = messages[-1]["content"], self._content_of(seen)
            is_text = isinstance(before, str) and isinstance(more, str)
            content = before + more if is_text else _as_parts(before) + _as_parts(more)
            messages[-1] = messages[-1] | {"content": content}
        return kind

    async def _converse(self) -> None:
        row, messages = self._row()
        messages = list(self._with_pictures(messages))
        description, transcript = self._stage.description, self.transcript
        kind = await self._reset(row, messages) if self._stage.code.environment else ""
        dialogue = Dialogue(messages, description.schemas[kind])
        turn: Turn | None = None
        while True:
            plan = transcript.plan(dialogue, after=turn)
            turn = transcript.begin(plan, transcript.sampling, dialogue.tools)
            with self._task.requester.start([turn.draw]) as flight:
                await flight.finish()
            message = with_reasoning_apart(turn.reply.message(whole=True))
            transcript.record(turn, message)
            if "tool_calls" not in message or not transcript.has_turns_left:
                break
            if not transcript.has_tokens_left:
                transcript.truncated = True
                break
            results = await self._call_tools(kind, [c["function"] for c in message["tool_calls"]])
            for call, result in zip(message["tool_calls"], results, strict=True):
                if "id" in call:
                    result["tool_call_id"] = call["id"]
            dialogue = replace(dialogue, messages=[*dialogue.messages, message, *results])
        if kind in description.rewarders:
            self.reward_name = description.rewarders[kind]
            self.reward = await self._call("the environment's get_reward", "get_reward")

    async def _call_tools(self, kind: str, calls: list[dict[str, Any]]) -> Messages:
        """Returns a message for each call, in order. If all tools are async, they run at once."""
        if any(call["name"] not in self._stage.description.async_tools[kind] for call in calls):
            return [await self._call_tool(kind, **call) for call in calls]
        tasks = [asyncio.create_task(self._call_tool(kind, **call)) for call in calls]
        try:
            return await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()

    async def _call_tool(self, kind: str, name: str, arguments: dict[str, Any]) -> Message:
        result: dict[str, Any] | None = None
        if all(name != tool["function"]["name"] for tool in self._stage.description.schemas[kind]):
            result = {"content": str({"error": f"Tool {name} not found."}), "failed": True}
        while result is None:
            try:
                result = await self._call(
                    f"the tool {name}", "tool", name=name, arguments=arguments
                )
            except ProcessLost as loss:
                # Without an environment, the episode has lost nothing but this call.
                if self._stage.code.environment:
                    raise
                self._losses.forgive(loss)
                self.process = await self._task.host.process()
        self.tool_calls += 1
        self.tool_errors += result["failed"]
        return {"role": "tool", "name": name, "content": self._content_of(result["content"])}

    async def _run_program(self) -> None:
        gate, vision = self._stage.gate, self._stage.chat.vision
        assert gate is not None and self.process is not None
        row, _ = self._row()
        if vision is not None and self._task.pictures:
            row["images"] = [_data_url(own, vision.token_side) for own in self._task.pictures]
        self.reward_name = self._stage.code.program.rpartition(":")[2]
        self._doing = f"the program {self.reward_name}"
        with gate.admit(self.transcript, self._task.requester) as session:
            arguments = {"episode": self.id, "row": row, "url": gate.url, "key": session.key}
            try:
                self.reward = await self.process.call(
                    "program", arguments, self._stage.code.timeout, session.has_been_busy
                )
            except CallFailed as cause:
                # A program is not at fault if it cannot cope with the end of its turns or tokens.
                if not (cause.exception and self.transcript.truncated and self.transcript.turns):
                    raise
                gate.note_excused(cause)
        turns = self.transcript.turns
        if not turns:
            raise CallFailed(session.refusal or "it made no request to its base_url")
        self.tool_calls = sum(len(turn.message.get("tool_calls", ())) for turn in turns)
