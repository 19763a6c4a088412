"""This module gives each episode's program a key to OpenAI's API, and records what it asks."""

import asyncio
import contextlib
import hashlib
import secrets
from collections.abc import AsyncIterator, Iterator

from rankherd._conversations.api_requests import Request
from rankherd._conversations.api_server import ApiServer, Exchange
from rankherd._conversations.chat import Chat
from rankherd._conversations.draws import Refusal, Requester
from rankherd._conversations.transcript import Ask, Transcript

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
        self._empty_replies = 0
        self._was_busy = False

    def has_been_busy(self) -> bool:
        """Returns whether the program has waited for the model since the last call."""
        was_busy, self._was_busy = self._was_busy, bool(self._handlers)
        return was_busy or self._was_busy

    def note_refusal(self, refusal: Refusal) -> None:
        self.refusal = f"its request was refused: {refusal}"

    def close(self) -> None:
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
            turns = [
                transcript.begin(plan, sampling, tools, request.seed)
                for plan in plans
                for _ in range(request.n)
            ]
            self._was_busy = True
            self._empty_replies += all(turn.draw.done for turn in turns)
            with self._requester.start([turn.draw for turn in turns]) as flight:
                yield Exchange([turn.reply for turn in turns], flight)
            for turn in turns:
                transcript.record(turn, turn.reply.message())
        finally:
            self._handlers.discard(handler)


class ProgramGate:
    """The ProgramGate is the server that the programs call. It listens only on loopback."""

    def __init__(self) -> None:
        self.url = ""
        # A key is looked up by its digest, so that the time of the lookup tells nothing about it.
        self._sessions: dict[bytes, Session] = {}

    @classmethod
    async def open(cls, chat: Chat) -> "ProgramGate":
        gate = cls()
        server = ApiServer(chat, lambda key: gate._sessions.get(_digest(key)))
        gate.url = await server.listen("127.0.0.1", 0)
        return gate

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
