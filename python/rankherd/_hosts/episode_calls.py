"""This module serves the conversation host's calls of tools, environments and programs.

The other side is _conversations/user_hosts.py. Each request has an id, and is answered under that
id in one of the forms that channel.py describes, in any order. It needs only the standard library.
"""

import asyncio
import base64
import ctypes
import faulthandler
import inspect
import io
import os
import signal
import socket
import sys
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from rankherd._hosts.call_runner import ALL_STACKS_SIGNAL, CallRunner, Finish, Lane
from rankherd._hosts.channel import (
    InputError,
    allow_many_files,
    describe,
    frame,
    read_frames,
    summary_of,
    users_traceback,
)
from rankherd._hosts.episode_code import EpisodeCode
from rankherd._hosts.process_group import kill_group
from rankherd._hosts.reward import to_score
from rankherd._hosts.reward_arguments import PromptGroup

_PR_SET_PDEATHSIG = 1


def _is_block(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") in ("text", "image") and part["type"] in part


def _image_url(image: Any) -> str:
    """Returns a Pillow image as a data: URL. Any other value should be such a URL already."""
    if not hasattr(image, "save"):
        return str(image)
    file = io.BytesIO()
    image.convert("RGB").save(file, "PNG", compress_level=1)
    return "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()


def _content_of(result: Any) -> str | list[dict[str, Any]]:
    """Returns a result as text, or TRL's list of content blocks as parts in OpenAI's format."""
    if not (isinstance(result, list) and result and all(map(_is_block, result))):
        return str(result)
    return [
        {"type": "text", "text": str(part["text"])}
        if part["type"] == "text"
        else {"type": "image_url", "image_url": {"url": _image_url(part["image"])}}
        for part in result
    ]


def _then(convert: Callable[[Any], Any]) -> Finish:
    def finish(value: Any, error: Exception | None) -> Any:
        if error is not None:
            raise error
        return convert(value)

    return finish


@dataclass
class _Seat:
    """A Seat is what one episode holds here. As in TRL, a later episode reuses its environment."""

    kind: str
    environment: Any = None
    tools: dict[str, Callable[..., Any]] = field(default_factory=dict)
    lane: Lane = field(default_factory=Lane)


class _Calls:
    """Each public method serves the request of its name, on the thread that reads the requests."""

    def __init__(
        self, code: EpisodeCode, runner: CallRunner, reply: Callable[[int, Any], None]
    ) -> None:
        self._code = code
        self._runner = runner
        self._reply = reply
        self._seats: dict[int, _Seat] = {}
        self._idle: dict[str, list[_Seat]] = {kind: [] for kind in code.factories}
        self._plain_tools = code.tools_of(None)
        self._logged: set[tuple[str, type]] = set()

    def _seat(self, episode: int) -> _Seat:
        return self._seats.setdefault(episode, _Seat("", tools=self._plain_tools))

    def _run(self, call: int, seat: _Seat, function: partial[Any], finish: Finish) -> None:
        lane = None if inspect.iscoroutinefunction(function) else seat.lane
        self._runner.run(call, function, lane, finish)

    def reset(self, call: int, episode: int, kind: str, row: dict[str, Any]) -> None:
        idle = self._idle[kind]
        seat = self._seats[episode] = idle.pop() if idle else _Seat(kind)

        def work() -> Any:
            if seat.environment is None:
                seat.environment = self._code.factories[kind]()
                seat.tools = self._code.tools_of(seat.environment)
            return seat.environment.reset(**row)

        finish = _then(lambda seen: None if seen is None else _content_of(seen))
        self._run(call, seat, partial(work), finish)

    def tool(self, call: int, episode: int, name: str, arguments: dict[str, Any]) -> None:
        def finish(result: Any, error: Exception | None) -> dict[str, Any]:
            if error is None:
                return {"content": _content_of(result), "failed": False}
            if (name, type(error)) not in self._logged:
                self._logged.add((name, type(error)))
                news = f"{name} has raised its first {type(error).__name__}, which is its result:"
                print(news, users_traceback(error), sep="\n", end="", file=sys.stderr)
            return {"content": str({"error": str(error)}), "failed": True}

        seat = self._seat(episode)
        self._run(call, seat, partial(seat.tools[name], **arguments), finish)

    def get_reward(self, call: int, episode: int) -> None:
        seat = self._seat(episode)
        self._run(call, seat, partial(seat.environment.get_reward), _then(to_score))

    def program(self, call: int, episode: int, row: dict[str, Any], url: str, key: str) -> None:
        assert self._code.program is not None
        program = partial(self._code.program, row, url, key)
        self._run(call, self._seat(episode), program, _then(to_score))

    def grade(self, call: int, reward: int, episodes: list[int], responses: dict[str, Any]) -> None:
        function, group = self._code.rewards[reward], PromptGroup.of_call(responses)
        seats = [self._seats[episode] for episode in episodes]
        group.environments = [seat.environment for seat in seats]
        finish = _then(lambda returned: function.grades(returned, group))
        self._run(call, seats[0], partial(function.start, group), finish)

    def release(self, call: int, episode: int, reusable: bool) -> None:
        seat = self._seats.pop(episode, None)
        if seat and reusable and seat.environment is not None:
            self._idle[seat.kind].append(seat)
        elif seat:
            seat.lane.close()

    def interrupt(self, call: int, target: int) -> None:
        def work() -> None:
            self._reply(call, {"result": self._runner.interrupt(target)})

        threading.Thread(target=work, daemon=True).start()


def _dispatch(requests: Iterator[Any], calls: _Calls, reply: Callable[[int, Any], None]) -> None:
    try:
        for request in requests:
            try:
                getattr(calls, request["operation"])(request["id"], **request["arguments"])
            except Exception as error:
                reply(request["id"], describe(error))
    finally:
        # The user's code may have started processes, which are in this one's group.
        kill_group(os.getpid())
        os.kill(os.getpid(), signal.SIGKILL)


def serve(link: socket.socket, stacks: int) -> None:
    """Loads the code that the first request names, and then serves calls until the link closes."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    allow_many_files()
    faulthandler.register(ALL_STACKS_SIGNAL, stacks, all_threads=True)
    lock = threading.Lock()

    def reply(call: int, outcome: dict[str, Any]) -> None:
        data = frame({"id": call, **outcome})
        with lock:
            link.sendall(data)

    loop = asyncio.new_event_loop()
    asyncio.set_event_loop(loop)
    requests = read_frames(link.makefile("rb"))
    load = next(requests)
    try:
        code = EpisodeCode(**load["code"])
        calls = _Calls(code, CallRunner(loop, reply), reply)
        reply(0, {"result": code.describe() if load["describe"] else None})
    except InputError as error:
        return reply(0, {"refused": str(error)})
    except BaseException as error:
        return reply(0, describe(error) | {"raised": summary_of(error)})
    threading.Thread(target=_dispatch, args=(requests, calls, reply), daemon=True).start()
    loop.run_forever()
