"""This module gives each episode's program a key to OpenAI's API, and records what it asks."""

import asyncio
import contextlib
import hashlib
import secrets
import sys
from collections.abc import AsyncIterator, Callable, Iterator

from rankherd._conversations.api_requests import Request
from rankherd._conversations.api_server import ApiServer, Exchange
from rankherd._conversations.chat import Chat
from rankherd._conversations.draws import Flight, Refusal, Requester
from rankherd._conversations.transcript import Ask, Transcript
from rankherd._conversations.user_hosts import CallFailed

# Beyond the episode's limits, a program gets this many empty replies, so that its loop can end in
# the usual way and return a reward. After that, its requests are refused.
_MAX_EMPTY_REPLIES = 16


class Session:
    """A Session is the endpoint that one episode's key opens."""

    name = "policy"

    def __init__(self, transcript: Transcript, requester: Requester) -> None:
        self._transcript = transcript
        self._requester = requester
        self.key = f"episode-{secrets.token_hex(24)}"
        self.context_tokens = transcript.limits.context_tokens
        self.refusal = ""
        """What was wrong with the latest request that was refused."""
        self._handlers: set[asyncio.Task[object]] = set()
        # Each request under way has a function that records its turns.
        self._flights: dict[Flight, Callable[[], None]] = {}
        self._empty_replies = 0
        self._was_busy = False

    def has_been_busy(self) -> bool:
        """Returns whether the program has waited for the model since the last call."""
        was_busy, self._was_busy = self._was_busy, self._awaited() is not None
        return was_busy or self._was_busy

    def _awaited(self) -> Flight | None:
        return next((flight for flight in self._flights if not flight.ended.is_set()), None)

    def note_refusal(self, refusal: Refusal) -> None:
        self.refusal = f"its request was refused: {refusal}"

    def _end(self, flight: Flight) -> None:
        """Records what has been sampled, since a program may have read a stream's first tokens."""
        if record := self._flights.pop(flight, None):
            flight.close()
            record()

    def close(self) -> None:
        for flight in list(self._flights):
            self._end(flight)
        for handler in self._handlers:
            handler.cancel()

    @contextlib.asynccontextmanager
    async def exchange(self, request: Request, asks: list[Ask]) -> AsyncIterator[Exchange]:
        transcript, handler = self._transcript, asyncio.current_task()
        assert handler is not None
        if self._empty_replies >= _MAX_EMPTY_REPLIES:
            raise Refusal("the episode has used up its turns or tokens", "context_length_exceeded")
        self._handlers.add(handler)
        try:
            plans = await asyncio.to_thread(lambda: list(map(transcript.plan, asks)))
            sampling, tools = request.sampling(transcript.sampling), request.tools_to_read()
            plans = [plan for plan in plans for _ in range(request.n)]
            # Requests run at the same time only if the episode has enough tokens for all of them.
            most = sampling["max_new_tokens"]
            while (other := self._awaited()) and not transcript.has_room_for(plans, most):
                await other.ended.wait()
            turns = [
                transcript.begin(plan, sampling, tools, request.seed, sharers=len(plans) - number)
                for number, plan in enumerate(plans)
            ]
            self._was_busy = True
            self._empty_replies += all(turn.draw.done for turn in turns)

            def record() -> None:
                for turn in turns:
                    is_seen = request.token_limit() != 0
                    transcript.record(turn, turn.reply.message() if is_seen else None)

            flight = self._requester.start([turn.draw for turn in turns])
            self._flights[flight] = record
            try:
                yield Exchange([turn.reply for turn in turns], flight)
            finally:
                self._end(flight)
        finally:
            self._handlers.discard(handler)


class ProgramGate:
    """The ProgramGate is the server that the programs call. It listens only on loopback."""

    def __init__(self) -> None:
        self.url = ""
        # A key is looked up by its digest, so that the time of the lookup tells nothing about it.
        self._sessions: dict[bytes, Session] = {}
        self._excused: set[str] = set()

    @classmethod
    async def open(cls, chat: Chat) -> "ProgramGate":
        gate = cls()
        server = ApiServer(chat, lambda key: gate._sessions.get(_digest(key)))
        gate.url = await server.listen("127.0.0.1", 0)
        return gate

    def note_excused(self, cause: CallFailed) -> None:
        """Logs the first exception of each class that a program raises after it was cut off."""
        if cause.exception not in self._excused:
            self._excused.add(cause.exception)
            news = f"a program that was cut off has raised its first {cause.exception}:"
            print(news, cause.stack, sep="\n", file=sys.stderr)

    @contextlib.contextmanager
    def admit(self, transcript: Transcript, requester: Requester) -> Iterator[Session]:
        """The session's key works only within this block."""
        session = Session(transcript, requester)
        self._sessions[_digest(session.key)] = session
        try:
            yield session
        finally:
            del self._sessions[_digest(session.key)]
            session.close()


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode(errors="replace")).digest()
