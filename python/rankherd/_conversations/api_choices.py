"""This module writes a reply as one of the `choices` of OpenAI's API, whole or in pieces."""

import json
import secrets
from typing import Any

from rankherd._conversations.api_requests import ChatRequest, Request, TextRequest
from rankherd._conversations.chat import Chat
from rankherd._conversations.replies import Reply
from rankherd._conversations.transcript import Ask

Json = dict[str, Any]
Report = dict[str, Any]
"""A TokenReport of proto/rankherd/wire/rollout.proto."""

# JSON has no infinity, and OpenAI gives this log-prob to a token that cannot occur.
_LEAST_LOGPROB = -9999.0


def _number(logprob: Any) -> float:
    return max(_LEAST_LOGPROB, float(logprob))


def _likeliest(report: Report) -> list[tuple[int, float]]:
    return list(zip(report["top_tokens"], map(_number, report["top_logprobs"]), strict=True))


class Choice:
    """Each call of piece() gives what is new. One call after the draw has ended gives all of it."""

    def __init__(self, chat: Chat, request: Request, reply: Reply, index: int) -> None:
        self._chat = chat
        self._request = request
        self._reply = reply
        self._draw = reply.draw
        self._index = index
        self._sent_text = 0
        self._sent_tokens = 0
        self._has_begun = False
        self._has_ended = False

    def tokens(self) -> list[int]:
        return self._draw.tokens

    def piece(self) -> Json | None:
        if self._has_ended or not (self._draw.done or self._sent_tokens < len(self.tokens())):
            return None
        new = slice(self._sent_tokens, len(self.tokens()))
        piece: Json = {"index": self._index, "finish_reason": None, "logprobs": None}
        if self._draw.done:
            piece |= {"finish_reason": "length" if self._draw.is_cut_off else "stop"}
        piece |= self._fields(new)
        if self._request.return_token_ids:
            piece |= {"token_ids": self.tokens()[new]}
        self._sent_tokens, self._has_begun, self._has_ended = new.stop, True, self._draw.done
        return piece

    def _new_text(self, text: str) -> str:
        new = text[self._sent_text :]
        self._sent_text += len(new)
        return new

    def _token_text(self, token: int) -> str:
        return self._chat.bytes_of(token).decode(errors="replace")

    def _fields(self, new: slice) -> Json:
        raise NotImplementedError


class ChatChoice(Choice):
    _request: ChatRequest

    def _fields(self, new: slice) -> Json:
        streams = self._request.stream
        done = self._reply.message() if self._draw.done else {}
        text = done["content"] if done else self._reply.settled_text()
        message: Json = {} if self._has_begun else {"role": "assistant"}
        message["content"] = self._new_text(text)
        if reasoning := done.get("reasoning_content") or done.get("thinking"):
            message["reasoning_content"] = reasoning
        fields: Json = {"delta" if streams else "message": message}
        if calls := done.get("tool_calls", [])[: None if self._request.parallel_tool_calls else 1]:
            fields["finish_reason"] = "tool_calls"
            message["content"] = message["content"] or None
            message["tool_calls"] = [self._call(index, call) for index, call in enumerate(calls)]
        if self._request.top_count() is not None:
            pairs = zip(self.tokens()[new], self._draw.reports[new], strict=True)
            fields["logprobs"] = {"content": [self._entry(*pair) for pair in pairs]}
        return fields

    def _call(self, index: int, call: Json) -> Json:
        name, arguments = call["function"]["name"], call["function"]["arguments"]
        return {
            **({"index": index} if self._request.stream else {}),
            "id": call.get("id") or f"call_{secrets.token_hex(12)}",
            "type": "function",
            "function": {"name": name, "arguments": json.dumps(arguments, ensure_ascii=False)},
        }

    def _entry(self, token: int, report: Report) -> Json:
        likeliest = [self._scored(*pair) for pair in _likeliest(report)]
        return self._scored(token, _number(report["logprob"])) | {"top_logprobs": likeliest}

    def _scored(self, token: int, logprob: float) -> Json:
        data = list(self._chat.bytes_of(token))
        return {"token": self._token_text(token), "logprob": logprob, "bytes": data}


class TextChoice(Choice):
    _request: TextRequest

    def __init__(
        self, chat: Chat, request: TextRequest, reply: Reply, index: int, ask: Ask
    ) -> None:
        super().__init__(chat, request, reply, index)
        self._echo = ask if isinstance(ask, str) else ""
        if request.echo and isinstance(ask, list):
            (self._echo,) = chat.tokenizer.decode([ask])
        self._offset = 0 if request.echo else len(self._echo)

    def tokens(self) -> list[int]:
        # A request for no tokens only scores its prompt, for which the rollout has to sample one.
        return self._draw.tokens if self._request.max_tokens else []

    def _fields(self, new: slice) -> Json:
        draw, request = self._draw, self._request
        text = self._reply.text() if draw.done else self._reply.settled_text()
        echoes = request.echo and not self._has_begun
        fields: Json = {
            "text": (self._echo if echoes else "") + self._new_text(text if self.tokens() else "")
        }
        if request.return_token_ids and not self._has_begun:
            fields["prompt_token_ids"] = draw.prompt.tokens
        if request.logprobs is not None:
            scored: list[tuple[int, Report | None]] = []
            if echoes:
                scored += zip(draw.prompt.tokens, [None, *draw.prompt_reports], strict=False)
            scored += zip(self.tokens()[new], draw.reports[new], strict=True)
            fields["logprobs"] = self._logprobs(scored)
        return fields

    def _logprobs(self, scored: list[tuple[int, Report | None]]) -> Json:
        lists: Json = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        for token, report in scored:
            text = self._token_text(token)
            top: dict[str, float] | None = None
            if report:
                # Tokens with the same text share an entry, which gets the highest log-prob.
                top = {}
                for other, logprob in [*_likeliest(report), (token, _number(report["logprob"]))]:
                    top.setdefault(self._token_text(other), logprob)
            lists["tokens"].append(text)
            lists["token_logprobs"].append(_number(report["logprob"]) if report else None)
            lists["top_logprobs"].append(top)
            lists["text_offset"].append(self._offset)
            self._offset += 0 if token in self._chat.silent_tokens else len(text)
        return lists
