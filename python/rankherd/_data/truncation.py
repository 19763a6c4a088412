"""This module truncates a prompt from the left, and keeps the chat template's own text intact."""

import bisect
import itertools
from collections.abc import Callable, Sequence

from rankherd._data.columns import Messages


class Truncation:
    """A Truncation shortens one prompt by removing characters from the start of the user's text.

    System messages, and everything before the first user message, are always kept. When a user
    message is removed, so are the replies to it. A cut never removes any of `marks`, which are the
    image placeholders.
    """

    def __init__(self, prompt: str | Messages, marks: Sequence[str]) -> None:
        self._is_text = isinstance(prompt, str)
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        self._messages = messages
        self._turns = [i for i, m in enumerate(messages) if m["role"] == "user"]
        self._turns = self._turns or [len(messages) - 1]
        texts = [message.get("content") or "" for message in messages]
        self._starts = [0, *itertools.accumulate(len(texts[i]) for i in self._turns)]
        self._deepest = self._starts[-1] - 1
        for i in range(self._turns[0], len(messages)):
            if places := [place for mark in marks if (place := texts[i].find(mark)) >= 0]:
                turn = bisect.bisect_right(self._turns, i) - 1
                in_turn = self._turns[turn] == i
                self._deepest = (
                    self._starts[turn] + min(places) if in_turn else self._starts[turn + 1] - 1
                )
                break

    def shortest(self) -> str | Messages:
        return self._cut(self._deepest)

    def longest_that(self, fits: Callable[[str | Messages], bool]) -> str | Messages:
        """Returns the longest truncated prompt for which `fits` is true.

        The shortest prompt must fit. The search grows from that one, so that it never tokenizes a
        prompt that is much too long.
        """
        kept, too_many = 0, 256
        while too_many < self._deepest and fits(self._cut(self._deepest - too_many)):
            kept, too_many = too_many, 2 * too_many
        too_many = min(too_many, self._deepest)
        while too_many - kept > 1:
            middle = (kept + too_many) // 2
            if fits(self._cut(self._deepest - middle)):
                kept = middle
            else:
                too_many = middle
        return self._cut(self._deepest - kept)

    def _cut(self, removed: int) -> str | Messages:
        messages = self._messages
        if removed > 0:
            turn = bisect.bisect_right(self._starts, removed) - 1
            first, *rest = messages[self._turns[turn] :]
            first = {**first, "content": first["content"][removed - self._starts[turn] :]}
            passed = messages[self._turns[0] : self._turns[turn]]
            rules = [m for m in passed if m["role"] in ("system", "developer")]
            messages = [*messages[: self._turns[0]], *rules, first, *rest]
        return str(messages[0]["content"]) if self._is_text else messages
