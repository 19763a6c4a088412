"""This module turns conversations into a model's tokens, and its tokens into text."""

import base64
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from pathlib import Path
from typing import Any, NamedTuple

from rankherd._conversations.call_formats import MARKER_ENDS
from rankherd._conversations.parser_choice import parser_for
from rankherd._conversations.tool_calls import ReplyParser
from rankherd._data.chat_template import REPLY_MARK, ChatTemplate
from rankherd._data.columns import Messages
from rankherd._data.image_prompts import ImagePrompts
from rankherd._data.images import Grid, RowImage, Vision
from rankherd._data.tokenizer import Tokenizer
from rankherd._hosts.channel import InputError
from rankherd._hosts.pinned import pinned


class Picture(NamedTuple):
    rows: int
    columns: int
    pixels: str
    """These are the resized image's RGB bytes, in base64."""

    def at(self, start: int, number: int) -> dict[str, int]:
        """Returns an Image message."""
        return {"start": start, "rows": self.rows, "columns": self.columns, "number": number}


class ImagePart(dict[str, str]):
    """An ImagePart is a part of a message's content. As JSON, it does not show its pixels."""

    def __init__(self, picture: Picture) -> None:
        super().__init__(type="image")
        self.picture = picture


def pictures_in(messages: Messages) -> list[Picture]:
    lists = [m["content"] for m in messages if isinstance(m.get("content"), list)]
    return [part.picture for parts in lists for part in parts if isinstance(part, ImagePart)]


@dataclass(frozen=True)
class Context:
    """A Context is tokens, with the index at which each of their images starts."""

    tokens: list[int]
    images: list[tuple[int, Picture]] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.tokens)

    def __add__(self, more: "Context") -> "Context":
        moved = [(start + len(self), picture) for start, picture in more.images]
        return Context(self.tokens + more.tokens, self.images + moved)


@dataclass(frozen=True)
class Dialogue:
    """A Dialogue is all that the chat template renders for one request."""

    messages: Messages
    tools: list[Any] = field(default_factory=list)
    arguments: dict[str, Any] = field(default_factory=dict)
    """The template gets these as further variables."""
    opening: str = ""
    """The reply is made to begin with this text."""


class TooLong(Exception):
    """The text has far more tokens than the limit, so they have not been counted."""


class Chat:
    """The arguments come from JobInputs::ChatSettings()."""

    def __init__(
        self, folder: str, data: dict[str, Any], vocab_size: int, vision: dict[str, int] | None
    ) -> None:
        self._folder = Path(folder)
        self.tokenizer = Tokenizer(self._folder)
        self.vocab_size = vocab_size
        self._stop_tokens = self.tokenizer.stop_tokens()
        self._plain = ChatTemplate.of_job(self.tokenizer, data)
        self._with_tools = ChatTemplate.of_job(self.tokenizer, data | {"tools": "[]"})
        self.vision = Vision(**vision) if vision else None
        self.images = ImagePrompts(self.vision, self.tokenizer, pinned) if self.vision else None
        self.bytes_of = cache(lambda token: self.tokenizer.token_texts([token])[0])

    @cached_property
    def parser(self) -> ReplyParser | None:
        """The reader of this model's tool calls, or None if its template writes none."""
        return parser_for(self._folder, self.tokenizer, lambda m, t: self.render(Dialogue(m, t)))

    @cached_property
    def silent_tokens(self) -> set[int]:
        """The special tokens that a reply's text leaves out, which those of tool calls are not."""
        marks = ("think>", *MARKER_ENDS)
        special = self.tokenizer.special_ids()
        return {token for token in special if not self.tokenizer.text_of(token).endswith(marks)}

    def render(self, dialogue: Dialogue, for_reply: bool = True) -> str:
        template = self._with_tools if dialogue.tools else self._plain
        own = {"tools": dialogue.tools or None, "add_generation_prompt": for_reply}
        text = template.render_at("messages", dialogue.messages, dialogue.arguments | own)
        return text + dialogue.opening if for_reply else text

    def encode(
        self, text: str, pictures: list[Picture], limit: int, templated: bool = True
    ) -> Context:
        tokens = self.tokenizer.encode_unless_huge(text, templated, limit)
        if tokens is None:
            raise TooLong
        if self.images is None:
            return Context(tokens)
        grids = [Grid(picture.rows, picture.columns) for picture in pictures]
        try:
            tokens, starts = self.images.expand("", tokens, grids)
        except InputError as error:
            raise InputError("the text has image tokens that belong to no image") from error
        return Context(tokens, list(zip(starts, pictures, strict=True)))

    def prompt(self, dialogue: Dialogue, limit: int) -> Context:
        return self.encode(self.render(dialogue), pictures_in(dialogue.messages), limit)

    def sequel(self, dialogue: Dialogue, reply: int, stopped: bool, limit: int) -> Context | None:
        """Returns the tokens between the sampled message at index `reply` and the next reply.

        `stopped` says whether that message has its stop token. The result is None if the template
        leaves the message out.
        """
        marked = [*dialogue.messages[:reply], {"role": "assistant", "content": REPLY_MARK}]
        news = dialogue.messages[reply + 1 :]
        _, mark, text = self.render(replace(dialogue, messages=marked + news)).partition(REPLY_MARK)
        if not mark:
            return None
        if stopped:
            closed = self.render(replace(dialogue, messages=marked), for_reply=False)
            closing = closed.partition(REPLY_MARK)[2].rstrip()
        else:
            closing = ""
        # The closing is tokenized along, because a tokenizer treats the start of a text specially.
        sequel = self.encode(text, pictures_in(news), limit)
        ending = self.tokenizer.encode(closing, templated=True)
        skip = len(ending) if sequel.tokens[: len(ending)] == ending else 0
        # Some templates begin the next message with the token at which the model stops.
        if stopped and sequel.tokens[skip:] and sequel.tokens[skip] in self._stop_tokens:
            skip += 1
        return Context(sequel.tokens[skip:], [(start - skip, p) for start, p in sequel.images])

    def content_of(self, parts: str | list[dict[str, Any]], limit: int) -> str | list[Any]:
        """Converts content in OpenAI's format for the template, and decodes its images."""
        if isinstance(parts, str):
            return parts
        if all(part["type"] == "text" for part in parts):
            return "\n".join(part["text"] for part in parts)
        if self.vision is None:
            raise InputError("a message has an image, and the model reads only text")
        content: list[Any] = []
        for part in parts:
            if part["type"] == "text":
                content.append(part)
                continue
            grid, pixels = RowImage("an image", part["image_url"]["url"], self.vision).decode()
            content.append(ImagePart(Picture(*grid, base64.b64encode(pixels).decode())))
            limit -= grid.rows * grid.columns
            if limit < 0:
                raise TooLong
        return content

    def drops_space(self, token: int) -> bool:
        """Returns whether this token's leading space is left out where it begins a reply."""
        is_spaced = self.bytes_of(token).startswith(b" ")
        return is_spaced and not self.tokenizer.decode([[token]])[0].startswith(" ")
