"""This module places a row's images in its prompt, and inserts the tokens that stand for them."""

import base64
from collections.abc import Callable
from pathlib import Path
from typing import Any

from rankherd._data.columns import IMAGE_MARK, Messages
from rankherd._data.images import Grid, RowImage, Vision
from rankherd._data.text_files import Row
from rankherd._data.tokenizer import Tokenizer
from rankherd._hosts.channel import InputError

# Only this many images are fully decoded when the data is checked, because decoding a large dataset
# would delay the job's start. For the other images, only the header is read.
_IMAGES_DECODED_AHEAD = 256


def _as_parts(text: str) -> list[dict[str, str]]:
    parts: list[dict[str, str]] = []
    for piece in text.split(IMAGE_MARK):
        parts += [{"type": "image"}, {"type": "text", "text": piece}]
    return [part for part in parts[1:] if part.get("text") != ""]


class ImagePrompts:
    def __init__(
        self, vision: Vision, tokenizer: Tokenizer, locate: Callable[[Path], Path]
    ) -> None:
        self._vision = vision
        self._locate = locate
        self._token = tokenizer.text_of(vision.image_token)
        self._frame = tokenizer.text_of(vision.start_token), tokenizer.text_of(vision.end_token)
        self._checked = 0
        self.marks = (IMAGE_MARK, self._frame[0], self._token)
        """The strings that can begin an image placeholder in a prompt."""

    def in_text(self, text: str, count: int) -> str:
        """Inserts the image tokens for `count` images into a prompt that uses no chat template."""
        (message,) = self._marked([{"role": "user", "content": text}], count)
        return str(message["content"]).replace(IMAGE_MARK, self._token.join(self._frame))

    def in_messages(self, messages: Messages, count: int) -> Messages:
        """Returns `messages` with each image placeholder as a content part, for a chat template."""
        return [
            {**m, "content": _as_parts(m["content"])}
            if IMAGE_MARK in (m.get("content") or "")
            else m
            for m in self._marked(messages, count)
        ]

    def check(self, row: Row, sources: list[Any]) -> list[Grid]:
        """Checks a row's images and returns their grids, which serve only for counting tokens.

        A grid that comes from an image's header alone may have its rows and columns swapped.
        """
        self._checked += len(sources)
        decodes = self._checked <= _IMAGES_DECODED_AHEAD
        return [i.decode()[0] if decodes else i.grid() for i in self._images(row, sources)]

    def decode(self, row: Row, sources: list[Any]) -> tuple[list[Grid], list[str]]:
        """Decodes and resizes a row's images. Returns their grids, and their pixels in base64."""
        decoded = [image.decode() for image in self._images(row, sources)]
        return [grid for grid, _ in decoded], [base64.b64encode(p).decode() for _, p in decoded]

    def expand(
        self, place: str, tokens: list[int], grids: list[Grid]
    ) -> tuple[list[int], list[int]]:
        """Repeats each image token once for every cell of its image's grid.

        Returns the new tokens, and the index at which each image starts in them.
        """
        places = [i for i, token in enumerate(tokens) if token == self._vision.image_token]
        if len(places) != len(grids):
            raise InputError(
                f"{place}: the row has {len(grids)} image(s), and its prompt has a place for "
                f"{len(places)}; mark each with {IMAGE_MARK}, or none"
            )
        expanded: list[int] = []
        starts, done = [], 0
        for index, grid in zip(places, grids, strict=True):
            expanded += tokens[done:index]
            starts.append(len(expanded))
            expanded += [self._vision.image_token] * (grid.rows * grid.columns)
            done = index + 1
        return expanded + tokens[done:], starts

    def _images(self, row: Row, sources: list[Any]) -> list[RowImage]:
        return [
            RowImage(f"{row.place}: image {i + 1}", source, self._vision, row, self._locate)
            for i, source in enumerate(sources)
        ]

    def _marked(self, messages: Messages, count: int) -> Messages:
        """Puts `count` image placeholders before the first user message's text, as TRL does.

        Messages that already contain a placeholder are returned unchanged.
        """
        texts = [message.get("content") or "" for message in messages]
        if any(IMAGE_MARK in text or self._token in text for text in texts):
            return messages
        first = next((i for i, message in enumerate(messages) if message["role"] == "user"), 0)
        opened = {**messages[first], "content": IMAGE_MARK * count + texts[first]}
        return [*messages[:first], opened, *messages[first + 1 :]]
