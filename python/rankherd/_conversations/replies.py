"""This module reads a draw as a reply: its text so far, and in the end its message."""

import codecs
from typing import Any

from rankherd._conversations.chat import Chat, Dialogue
from rankherd._conversations.draws import Draw
from rankherd._conversations.tool_calls import Message, without_start_of


class Reply:
    """`dialogue` is None for the completion of a text. Calls are read if there are `tools`."""

    def __init__(
        self, chat: Chat, draw: Draw, dialogue: Dialogue | None, tools: list[Any] | None = None
    ) -> None:
        self.draw = draw
        self._chat = chat
        self._begins_message = dialogue is not None and not dialogue.opening
        self._tools = tools or []
        self._parser = chat.parser if tools else None
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._decoded = 0
        self._text = dialogue.opening if dialogue else ""
        self._start = len(self._text)

    def whole_text(self) -> str:
        """Returns the text of the tokens so far, with any stop string but no stop token."""
        tokens = self.draw.tokens[self._decoded : len(self.draw.tokens) - self.draw.stopped]
        self._decoded += len(tokens)
        for token in tokens:
            if token not in self._chat.silent_tokens:
                is_first, self._begins_message = self._begins_message, False
                piece = self._chat.bytes_of(token)
                self._text += self._decoder.decode(
                    piece[is_first and self._chat.drops_space(token) :]
                )
        self._text += self._decoder.decode(b"", final=self.draw.done)
        return self._text

    def text(self) -> str:
        """Returns the text before the first stop string. The last token may hold several."""
        whole = self.whole_text()
        starts = [whole.find(stop, self._start) for stop in self.draw.stops]
        return whole[: min((start for start in starts if start >= 0), default=None)]

    def settled_text(self) -> str:
        """Returns the start of the text that is sure to be the start of the message's content."""
        text = without_start_of(self.whole_text(), self.draw.stops)
        return text[: self._parser.settled(text)] if self._parser else text

    def message(self, whole: bool = False) -> Message:
        """Returns the finished reply. With `whole`, it keeps the stop string."""
        text = self.whole_text() if whole else self.text()
        if self._parser is None:
            return {"role": "assistant", "content": text}
        # The opening of a demanded call is the end of the prompt, and belongs to the reply.
        prompt = self.draw.prompt.tokens
        start, missing = len(prompt), len(text[: self._start].encode())
        while start and missing > 0:
            start -= 1
            missing -= len(self._chat.bytes_of(prompt[start]))
        return self._parser.parse(
            text, self._tools, prompt[:start], prompt[start:] + self.draw.tokens
        )
