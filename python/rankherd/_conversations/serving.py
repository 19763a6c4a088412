"""This module is the endpoint of `rankherd serve`, whose requests know nothing of each other."""

import asyncio
import contextlib
import hmac
import secrets
import ssl
from collections.abc import AsyncIterator

from rankherd._conversations.api_requests import Request
from rankherd._conversations.api_server import ApiServer, Exchange
from rankherd._conversations.chat import Chat, Context, Dialogue
from rankherd._conversations.draws import Draw, Refusal, Requester, Rollout, Sampling, derive_seed
from rankherd._conversations.replies import Reply
from rankherd._conversations.transcript import Ask, prompt_of

_MAX_OPEN_SAMPLES = 4096


class Serving:
    """The arguments after `rollout` come from training/conversations/serving_driver.cc."""

    def __init__(
        self,
        chat: Chat,
        rollout: Rollout,
        *,
        name: str,
        host: str,
        port: int,
        tls_certificate: str,
        tls_key: str,
        token: str,
        context_tokens: int,
        max_prompt_tokens: int,
        sampling: Sampling,
    ) -> None:
        self._chat = chat
        self._requester = Requester(rollout)
        self.name = name
        self._address = host, port
        self._tls = None
        if tls_certificate:
            self._tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
            self._tls.load_cert_chain(tls_certificate, tls_key)
        self._token = token.encode()
        self.context_tokens = context_tokens
        self._max_prompt_tokens = min(max_prompt_tokens, context_tokens - 1)
        self._sampling = sampling

    async def listen(self) -> str:
        def find(key: str) -> Serving | None:
            return self if hmac.compare_digest(key.encode(errors="replace"), self._token) else None

        return await ApiServer(self._chat, find).listen(*self._address, self._tls)

    def resume(self) -> None:
        self._requester.resume()

    def note_refusal(self, refusal: Refusal) -> None:
        pass

    def _prompt_of(self, ask: Ask, request: Request) -> Context:
        prompt = prompt_of(self._chat, ask, self._max_prompt_tokens)
        wanted = min(request.token_limit() or 1, self._sampling["max_new_tokens"])
        if len(prompt) > self._max_prompt_tokens:
            most = f"a prompt may have {self._max_prompt_tokens}"
        elif len(prompt) + wanted > self.context_tokens:
            most = (
                f"with {wanted} more it exceeds the maximum context length of {self.context_tokens}"
            )
        else:
            return prompt
        raise Refusal(f"the prompt has {len(prompt)} tokens, and {most}", "context_length_exceeded")

    @contextlib.asynccontextmanager
    async def exchange(self, request: Request, asks: list[Ask]) -> AsyncIterator[Exchange]:
        prompts = await asyncio.to_thread(lambda: [self._prompt_of(ask, request) for ask in asks])
        if self._requester.open_draws + len(asks) * request.n > _MAX_OPEN_SAMPLES:
            busy = f"the server has room for {_MAX_OPEN_SAMPLES} completions at a time"
            raise Refusal(busy, "rate_limit_exceeded", status=429)
        sampling = request.sampling(self._sampling)
        seed = secrets.randbits(64) if request.seed is None else request.seed
        replies = []
        for ask, prompt in zip(asks, prompts, strict=True):
            most = min(sampling["max_new_tokens"], self.context_tokens - len(prompt))
            dialogue = ask if isinstance(ask, Dialogue) else None
            for number in range(request.n):
                draw = Draw(prompt, sampling | {"max_new_tokens": most}, derive_seed(seed, number))
                replies.append(Reply(self._chat, draw, dialogue, request.tools_to_read()))
        with self._requester.start([reply.draw for reply in replies]) as flight:
            yield Exchange(replies, flight)
