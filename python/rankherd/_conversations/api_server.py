"""This module serves OpenAI's API over HTTP, for `rankherd serve` and for episodes' programs."""

import asyncio
import json
import secrets
import ssl
import sys
import time
import traceback
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from typing import Any, NamedTuple, Protocol

from aiohttp import web
from aiohttp.typedefs import Handler
from pydantic import ValidationError

from rankherd._conversations.api_choices import ChatChoice, Choice, Json, TextChoice
from rankherd._conversations.api_requests import MAX_SAMPLES, ChatRequest, Request, TextRequest
from rankherd._conversations.chat import Chat, TooLong
from rankherd._conversations.draws import Flight, Refusal
from rankherd._conversations.replies import Reply
from rankherd._conversations.transcript import Ask
from rankherd._hosts.channel import InputError

_MAX_BODY_BYTES = 32 << 20
_MAX_BODY_VALUES = 1 << 20
_BODY_SECONDS = 60
_BACKLOG = 4096
_ERROR_TYPES = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error"}


class Exchange(NamedTuple):
    replies: list[Reply]
    """The `n` replies to the first prompt, then those to the second, and so on."""
    flight: Flight


class Endpoint(Protocol):
    """An Endpoint is what one API key opens."""

    name: str
    context_tokens: int

    def exchange(self, request: Request, asks: list[Ask]) -> AbstractAsyncContextManager[Exchange]:
        """Starts the replies. Those that are unfinished at the end of the block are dropped."""

    def note_refusal(self, refusal: Refusal) -> None: ...


def _refusal_of(error: Exception) -> Refusal:
    if isinstance(error, Refusal):
        return error
    if isinstance(error, ValidationError):
        first = error.errors(include_url=False, include_input=False)[0]
        # The location also names the alternative of a union, which is not a field.
        param = ".".join(str(p) for p in first["loc"] if isinstance(p, int) or _is_field(p))
        return Refusal(f"{param or 'the body'}: {first['msg']}", param=param or None)
    if isinstance(error, InputError):
        return Refusal(str(error).replace("this row", "them"), param="messages")
    if isinstance(error, TooLong):
        return Refusal("the prompt is far longer than the context", "context_length_exceeded")
    if isinstance(error, web.HTTPRequestEntityTooLarge):
        return Refusal(f"a request may have {_MAX_BODY_BYTES >> 20} MiB", status=413)
    if isinstance(error, web.HTTPNotFound):
        paths = "/v1/models, /v1/chat/completions and /v1/completions"
        return Refusal(f"there is no such path; this server has {paths}", status=404)
    if isinstance(error, web.HTTPException):
        return Refusal(error.reason, status=error.status)
    if isinstance(error, web.RequestPayloadError):
        return Refusal("the body cannot be read")
    if isinstance(error, TimeoutError):
        return Refusal(f"the body has not arrived within {_BODY_SECONDS} s", status=408)
    traceback.print_exception(error, file=sys.stderr)
    return Refusal(f"the server has failed: {type(error).__name__}", status=500)


def _is_field(name: str) -> bool:
    return name.isidentifier() and name not in ("str", "int") and not name.startswith("_")


def _error_body(refusal: Refusal) -> Json:
    kind = _ERROR_TYPES.get(refusal.status, "invalid_request_error")
    message = str(refusal)[:2000]
    return {
        "error": {"message": message, "type": kind, "param": refusal.param, "code": refusal.code}
    }


def _usage(exchange: Exchange, choices: list[Choice], n: int) -> Json:
    firsts = [reply.draw for reply in exchange.replies[::n]]
    read = sum(len(draw.prompt) for draw in firsts)
    written = sum(len(choice.tokens()) for choice in choices)
    return {
        "prompt_tokens": read,
        "completion_tokens": written,
        "total_tokens": read + written,
        "prompt_tokens_details": {"cached_tokens": sum(draw.cached_tokens for draw in firsts)},
    }


async def _send_event(response: web.StreamResponse, data: Any) -> None:
    await response.write(
        f"data: {data if isinstance(data, str) else json.dumps(data)}\n\n".encode()
    )


_ENDPOINT = web.RequestKey("endpoint", Endpoint)


class ApiServer:
    """`find` returns the endpoint that an API key opens, or None."""

    def __init__(self, chat: Chat, find: Callable[[str], Endpoint | None]) -> None:
        self._chat = chat
        self._find = find
        self._started = int(time.time())

    async def listen(self, host: str, port: int, tls: ssl.SSLContext | None = None) -> str:
        """Starts to serve, and returns the base URL."""
        app = web.Application(client_max_size=_MAX_BODY_BYTES, middlewares=[self._guard])
        app.router.add_get("/v1/models", self._list_models)
        app.router.add_get("/v1/models/{name:.+}", self._describe_model)
        app.router.add_post("/v1/chat/completions", self._complete)
        app.router.add_post("/v1/completions", self._complete)
        # A handler is cancelled when its client disconnects, which frees what its request holds.
        runner = web.AppRunner(app, handler_cancellation=True, access_log=None)
        await runner.setup()
        try:
            await web.TCPSite(runner, host, port, ssl_context=tls, backlog=_BACKLOG).start()
        except OSError as error:
            raise InputError(f"cannot listen on {host}:{port}: {error.strerror}") from error
        name = f"[{host}]" if ":" in host else host
        return f"{'https' if tls else 'http'}://{name}:{runner.addresses[0][1]}/v1"

    @web.middleware
    async def _guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        """Checks the key before any of the body is read, and gives errors OpenAI's format."""
        scheme, _, key = request.headers.get("Authorization", "").partition(" ")
        endpoint = self._find(key.strip()) if scheme.lower() == "bearer" else None
        try:
            if endpoint is None:
                raise Refusal("the API key is missing or wrong", "invalid_api_key", status=401)
            request[_ENDPOINT] = endpoint
            return await handler(request)
        except ConnectionError:
            raise
        except Exception as error:
            refusal = _refusal_of(error)
            if endpoint is not None:
                endpoint.note_refusal(refusal)
            return web.json_response(_error_body(refusal), status=refusal.status)

    def _model(self, http: web.Request) -> Json:
        endpoint = http[_ENDPOINT]
        return {
            "id": endpoint.name,
            "object": "model",
            "created": self._started,
            "owned_by": "rankherd",
            "max_model_len": endpoint.context_tokens,
        }

    async def _list_models(self, http: web.Request) -> web.Response:
        return web.json_response({"object": "list", "data": [self._model(http)]})

    async def _describe_model(self, http: web.Request) -> web.Response:
        return web.json_response(self._model(http))

    def _read(self, kind: type[Request], body: bytes, limit: int) -> tuple[Request, list[Ask]]:
        # Each value takes memory once it is parsed, and nearly each follows one of these marks.
        if sum(map(body.count, b",[{")) > _MAX_BODY_VALUES:
            raise Refusal(f"a request may have {_MAX_BODY_VALUES} commas and brackets", status=413)
        request = kind.model_validate_json(body)
        asks = request.asks(self._chat, limit)
        if len(asks) * request.n > MAX_SAMPLES:
            raise Refusal(f"a request may ask for {MAX_SAMPLES} completions in all", param="n")
        return request, asks

    async def _complete(self, http: web.Request) -> web.StreamResponse:
        endpoint = http[_ENDPOINT]
        if (http.content_length or 0) > _MAX_BODY_BYTES:
            raise web.HTTPRequestEntityTooLarge(_MAX_BODY_BYTES, http.content_length or 0)
        body = await asyncio.wait_for(http.read(), _BODY_SECONDS)
        is_chat = http.path.endswith("/chat/completions")
        kind = ChatRequest if is_chat else TextRequest
        request, asks = await asyncio.to_thread(self._read, kind, body, endpoint.context_tokens)
        chat_object = "chat.completion.chunk" if request.stream else "chat.completion"
        head = {
            "id": f"{'chatcmpl' if is_chat else 'cmpl'}-{secrets.token_hex(12)}",
            "object": chat_object if is_chat else "text_completion",
            "created": int(time.time()),
            "model": endpoint.name,
        }
        async with endpoint.exchange(request, asks) as exchange:
            choices: list[Choice] = [
                TextChoice(self._chat, request, reply, index, asks[index // request.n])
                if isinstance(request, TextRequest)
                else ChatChoice(self._chat, request, reply, index)
                for index, reply in enumerate(exchange.replies)
            ]
            once: Json = {}
            if is_chat and request.return_token_ids:
                once["prompt_token_ids"] = exchange.replies[0].draw.prompt.tokens
            if request.stream:
                response = await self._stream(http, exchange, choices, head, once)
            else:
                await exchange.flight.finish()
        # The end is sent only now, since a client's next request must find this one recorded.
        usage = {"usage": _usage(exchange, choices, request.n)}
        pieces = [piece for choice in choices if (piece := choice.piece())]
        if not request.stream:
            return web.json_response(head | {"choices": pieces} | usage | once)
        for piece in pieces:
            await _send_event(response, head | {"choices": [piece]} | once)
            once.clear()
        if request.stream_options.include_usage:
            await _send_event(response, head | {"choices": []} | usage)
        await _send_event(response, "[DONE]")
        return response

    async def _stream(
        self, http: web.Request, exchange: Exchange, choices: list[Choice], head: Json, once: Json
    ) -> web.StreamResponse:
        """Sends all pieces but the last ones. `once` goes with the first, and is then emptied."""
        # The rollout may still refuse the request, which then deserves an error status.
        await exchange.flight.advance()
        headers = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache"}
        response = web.StreamResponse(headers=headers)
        await response.prepare(http)
        while not exchange.flight.done:
            for piece in [piece for choice in choices if (piece := choice.piece())]:
                await _send_event(response, head | {"choices": [piece]} | once)
                once.clear()
            await exchange.flight.advance()
        return response
