"""This module asks the rollout for completions, through whichever driver the job has at present.

A request stays here until it is answered. If a fault replaces the driver, the request is sent again
and goes on after the tokens that have already arrived.
"""

import asyncio
import base64
import hashlib
import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

from rankherd._conversations.chat import Context

Sampling = dict[str, Any]
"""A Sampling message of proto/rankherd/wire/rollout.proto, in its JSON form."""


class Refusal(Exception):
    """The request cannot be served. `code` and `param` are for OpenAI's error format."""

    def __init__(
        self, message: str, code: str | None = None, param: str | None = None, status: int = 400
    ) -> None:
        super().__init__(message)
        self.code = code
        self.param = param
        self.status = status


def derive_seed(*parts: int) -> int:
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest(), "little")


class Draw:
    """A Draw is one completion, which grows as its tokens arrive."""

    def __init__(self, prompt: Context, sampling: Sampling, seed: int) -> None:
        self.prompt = prompt
        self.sampling = sampling
        self._seed = seed
        self.tokens: list[int] = []
        self.logprobs: list[float] = []
        self.versions: list[int] = []
        """The version of the weights that sampled each token."""
        self.reports: list[dict[str, Any]] = []
        self.prompt_reports: list[dict[str, Any]] = []
        self.stopped = False
        self.stop_string = ""
        self.cached_tokens = 0
        self.routing = ""
        """With routing replay, the experts of all of the sequence's tokens, in base64."""
        self.refusal = ""
        self.done = sampling["max_new_tokens"] <= 0
        # The number of tokens that had arrived when the request was last sent.
        self._sent_after = 0

    def request(self) -> dict[str, Any]:
        self._sent_after = drawn = len(self.tokens)
        rest = {"max_new_tokens": self.sampling["max_new_tokens"] - drawn}
        return {
            "tokens": self.prompt.tokens + self.tokens,
            "images": [
                picture.at(start, i) for i, (start, picture) in enumerate(self.prompt.images)
            ],
            "pixels": [picture.pixels for _, picture in self.prompt.images],
            "sampling": self.sampling | rest | ({"scores_prompt": False} if drawn else {}),
            "random_streams": [str(self._seed)],
            "retain": True,
            "drawn_before": drawn,
        }

    def take(self, output: dict[str, Any]) -> None:
        self.done = output["is_final"]
        self.refusal = output["refusal"]
        if self.refusal:
            return
        completion = output["completion"]
        # The final output repeats the tokens that have been streamed since the request was sent.
        known = len(self.tokens) - self._sent_after if self.done else 0
        versions = [int(s["version"]) for s in completion["versions"] for _ in range(s["tokens"])]
        self.tokens += completion["tokens"][known:]
        self.logprobs += completion["logprobs"][known:]
        self.reports += completion["reports"][known:]
        self.versions += versions[known:]
        self.prompt_reports = self.prompt_reports or completion["prompt_reports"]
        self.stopped = completion["stopped"]
        self.stop_string = base64.b64decode(completion["stop_string"]).decode()
        self.cached_tokens = min(completion["cached_tokens"], len(self.prompt.tokens))
        self.routing = completion["routing"]

    @property
    def stops(self) -> list[str]:
        return [base64.b64decode(stop).decode() for stop in self.sampling["stop_strings"]]

    @property
    def is_cut_off(self) -> bool:
        return self.done and not self.stopped and not self.stop_string

    def completion(self) -> dict[str, Any]:
        """Returns the draw as a Completion message."""
        spans = itertools.groupby(self.versions)
        return {
            "tokens": self.tokens,
            "logprobs": self.logprobs,
            "stopped": self.stopped,
            "stop_string": base64.b64encode(self.stop_string.encode()).decode(),
            "versions": [{"version": version, "tokens": len(list(run))} for version, run in spans],
            "cached_tokens": self.cached_tokens,
            "routing": self.routing,
        }


class Rollout:
    """`send` passes a FromHost message to the driver."""

    def __init__(self, send: Callable[[dict[str, Any]], None]) -> None:
        self.send = send
        self.ids = itertools.count(1)
        self.listeners: dict[int, Callable[[dict[str, Any]], None]] = {}
        self.drivers = 0
        """The number of drivers that the host has had."""
        self.awaited: set[int] = set()
        """The requests that the present driver has yet to answer."""

    def change_driver(self) -> None:
        self.drivers += 1
        self.awaited.clear()

    def deliver(self, request: int, output: dict[str, Any]) -> None:
        if listener := self.listeners.get(request):
            listener(output)


class Requester:
    """A Requester makes the draws of one group of episodes, or those of the server.

    They are sent only to a driver for which resume() has been called, since only that one has the
    right weights. `conversation` is as in a FromHost message.
    """

    def __init__(self, rollout: Rollout, conversation: int = 0) -> None:
        self._rollout = rollout
        self._conversation = conversation
        self._open: dict[int, Draw] = {}
        self._driver = -1
        self.newest_version = 0
        """The newest version of the weights that has sampled a token for this requester."""

    @property
    def is_heard(self) -> bool:
        return self._driver == self._rollout.drivers

    @property
    def open_draws(self) -> int:
        return len(self._open)

    def resume(self) -> None:
        if not self.is_heard:
            self._driver = self._rollout.drivers
            for request in self._open:
                self._send(request)

    def _send(self, request: int) -> None:
        if self.is_heard:
            self._rollout.awaited.add(request)
            generate = self._open[request].request()
            self._rollout.send(
                {"id": request, "generate": generate, "conversation": self._conversation}
            )

    def start(self, draws: list[Draw]) -> "Flight":
        flight = Flight(draws, self._withdraw)
        for draw in draws:
            if draw.done:
                continue
            request = next(self._rollout.ids)
            self._open[request] = flight.requests[request] = draw
            self._rollout.listeners[request] = partial(self._receive, request, flight)
            self._send(request)
        if flight.done:
            flight.ended.set()
        return flight

    def _receive(self, request: int, flight: "Flight", output: dict[str, Any]) -> None:
        draw = self._open[request]
        draw.take(output)
        self.newest_version = max([self.newest_version, *draw.versions[-1:]])
        if draw.done:
            self._close(request)
        flight.news.set()
        if flight.done:
            flight.ended.set()

    def _withdraw(self, request: int) -> None:
        if request in self._open:
            self._close(request)
            self._rollout.send({"id": request, "abort": True})

    def _close(self, request: int) -> None:
        del self._open[request], self._rollout.listeners[request]
        self._rollout.awaited.discard(request)


class Flight:
    """A Flight is some draws under way. Leaving its `with` block frees what they still hold."""

    def __init__(self, draws: list[Draw], withdraw: Callable[[int], None]) -> None:
        self.draws = draws
        self.requests: dict[int, Draw] = {}
        self.news = asyncio.Event()
        self.ended = asyncio.Event()
        """This is set once the rollout has no more to do for the flight."""
        self._withdraw = withdraw

    def __enter__(self) -> "Flight":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Ends each draw after the tokens that have arrived."""
        for request, draw in self.requests.items():
            self._withdraw(request)
            draw.done = True
        self.ended.set()

    @property
    def done(self) -> bool:
        return all(draw.done for draw in reversed(self.draws))

    async def advance(self) -> None:
        """Waits until some draw has grown or ended, unless all have ended."""
        if not self.done:
            await self.news.wait()
        self.news.clear()
        for draw in self.draws:
            if draw.refusal:
                raise Refusal(draw.refusal)

    async def finish(self) -> None:
        await self.advance()
        while not self.done:
            await self.advance()
