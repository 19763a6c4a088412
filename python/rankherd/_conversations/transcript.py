"""This module records the turns of one episode, token for token.

A request that adds to an earlier turn gets that turn's tokens as they were sampled, and only the
new text is tokenized. Any other request starts a new sequence.
"""

import json
from dataclasses import dataclass, field, replace
from typing import Any

from rankherd._conversations.chat import Chat, Context, Dialogue, TooLong, pictures_in
from rankherd._conversations.draws import Draw, Refusal, Sampling, derive_seed
from rankherd._conversations.redaction import Redactor
from rankherd._conversations.replies import Reply
from rankherd._conversations.tool_calls import Message
from rankherd._data.columns import Messages

Ask = Dialogue | str | list[int]
"""A request gives the model messages, a text, or tokens."""


@dataclass(frozen=True)
class Limits:
    max_turns: int
    max_prompt_tokens: int
    context_tokens: int
    """The most tokens that any one sequence may have."""


@dataclass(eq=False)
class Turn:
    ask: Ask
    reply: Reply
    parent: "Turn | None"
    """This turn's prompt begins with the prompt and the completion of its parent."""
    room: int
    """The episode's limits allow the completion this many tokens."""
    message: Message = field(default_factory=dict)

    @property
    def draw(self) -> Draw:
        return self.reply.draw

    @property
    def end(self) -> Context:
        return self.draw.prompt + Context(self.draw.tokens)

    @property
    def cost(self) -> int:
        """The tokens that count against max_new_tokens, or that may do so until the draw ends."""
        draw = self.draw
        sampled: int = len(draw.tokens) if draw.done else draw.sampling["max_new_tokens"]
        return sampled + _read_by(draw.prompt, self.parent) if sampled else 0

    def messages(self) -> Messages:
        """Returns the conversation up to the end of this turn."""
        if isinstance(self.ask, Dialogue):
            return [*self.ask.messages, self.message]
        return [
            {"role": "user", "content": self.ask if isinstance(self.ask, str) else ""},
            self.message,
        ]


@dataclass(frozen=True)
class Plan:
    ask: Ask
    prompt: Context | None
    """This is None if the prompt is far too long."""
    parent: Turn | None = None


def _read_by(prompt: Context, parent: Turn | None) -> int:
    """Returns how many tokens of a prompt count against max_new_tokens."""
    return len(prompt) - len(parent.end) if parent else 0


def _is_kept_in(text: str, turn: Turn | None) -> bool:
    """Returns whether `text` has the thinking and the content of `turn` and of its ancestors."""
    while turn is not None:
        parts = turn.message["content"].replace("<think>", "").split("</think>")
        if any(p.strip() not in text for p in [*parts, turn.message.get("reasoning_content", "")]):
            return False
        turn = turn.parent
    return True


def _gist(message: Message) -> Any:
    """Returns what must be equal in a message that a program sends back, whatever its client."""
    content = message.get("content") or ""
    if not isinstance(content, str):
        content = json.dumps(content)
    calls = [call["function"] for call in message.get("tool_calls") or []]
    functions = [(function["name"], function["arguments"]) for function in calls]
    return message["role"], content.strip(), functions, pictures_in([message])


class Transcript:
    """`sampling` has the job's settings, in which max_new_tokens is for the whole episode.

    `row` is the text of the data's row, in which nothing is taken for a secret.
    """

    def __init__(
        self,
        chat: Chat,
        limits: Limits,
        sampling: Sampling,
        seed: int,
        redactor: Redactor,
        row: str,
    ) -> None:
        self._chat = chat
        self.limits = limits
        self.sampling = sampling
        self._seed = seed
        self._redactor = redactor
        # The model has never read a secret, so what it has written is public too.
        self._public = row
        self._open: list[Turn] = []
        self.turns: list[Turn] = []
        """The turns that have ended, in the order in which they did."""
        self.begun = 0
        self.spent = 0
        """The number of tokens that count against max_new_tokens."""
        self.truncated = False

    @property
    def has_turns_left(self) -> bool:
        return self.begun < self.limits.max_turns

    @property
    def has_tokens_left(self) -> bool:
        return bool(self.spent < self.sampling["max_new_tokens"])

    def plan(self, ask: Ask, after: Turn | None = None) -> Plan:
        """Returns the prompt for `ask`. It changes nothing, and may run on any thread.

        If `after` is given, the messages are known to be that turn's, followed by new ones.
        """
        limit, ask = self.limits.context_tokens, self._redacted(ask)
        try:
            for turn in [after] if after else self.turns[::-1]:
                if (sequel := self._sequel(turn, ask, is_known=turn is after)) is not None:
                    return Plan(ask, turn.end + sequel, turn)
            return Plan(ask, prompt_of(self._chat, ask, limit))
        except TooLong:
            return Plan(ask, None)

    def _redacted(self, ask: Ask) -> Ask:
        if isinstance(ask, list):
            return _context_of(self._chat, ask).tokens
        if isinstance(ask, str):
            return str(self._redactor.redact(ask, self._public))
        return Dialogue(**self._redactor.redact(vars(ask), self._public))

    def _sequel(self, turn: Turn, ask: Ask, is_known: bool) -> Context | None:
        """Returns the tokens that `ask` adds to `turn`, or None if it does not extend that."""
        chat, limit = self._chat, self.limits.context_tokens
        if isinstance(ask, list):
            end = turn.end.tokens
            return Context(ask[len(end) :]) if ask[: len(end)] == end else None
        if isinstance(ask, str) and isinstance(turn.ask, str):
            before = turn.ask + turn.reply.whole_text()
            if turn.draw.stopped:
                before += chat.bytes_of(turn.draw.tokens[-1]).decode(errors="replace")
            return chat.encode(ask[len(before) :], [], limit) if ask.startswith(before) else None
        if not isinstance(ask, Dialogue) or not isinstance(turn.ask, Dialogue):
            return None
        if not is_known and not self._extends(ask, turn.ask, turn):
            return None
        return chat.sequel(ask, len(turn.ask.messages), turn.draw.stopped, limit)

    def _extends(self, ask: Dialogue, earlier: Dialogue, turn: Turn) -> bool:
        history = [*earlier.messages, turn.reply.message(whole=True)]
        news = ask.messages[len(history) :]
        if not news or (ask.tools, ask.arguments) != (earlier.tools, earlier.arguments):
            return False
        # The latest messages are compared first, since they are the likeliest to differ.
        pairs = list(zip(history, ask.messages, strict=False))
        if any(_gist(ours) != _gist(theirs) for ours, theirs in reversed(pairs)):
            return False
        # As in TRL, the results of tools always continue the sequence.
        if all(message["role"] == "tool" for message in news):
            return True
        # A template may rewrite the history, as Qwen3's drops the thinking before a new question.
        text = self._chat.render(ask)
        closed = self._chat.render(replace(ask, messages=ask.messages[: len(history)]), False)
        as_sampled = self._chat.render(replace(earlier, opening="")) + turn.reply.whole_text()
        if text.startswith(as_sampled):
            return True
        return text.startswith(closed.rstrip()) and _is_kept_in(closed, turn)

    def has_room_for(self, plans: list[Plan], most: int) -> bool:
        """Returns whether the open turns leave a completion of each plan `most` tokens."""
        reads = [_read_by(plan.prompt, plan.parent) for plan in plans if plan.prompt is not None]
        return sum(reads) + most * len(reads) <= self._unclaimed()

    def _unclaimed(self) -> int:
        return int(self.sampling["max_new_tokens"]) - self.spent - sum(t.cost for t in self._open)

    def begin(
        self,
        plan: Plan,
        sampling: Sampling,
        tools: list[Any],
        seed: int | None = None,
        sharers: int = 1,
    ) -> Turn:
        """Returns a turn to draw. Beyond the episode's limits, its draw is empty and done.

        The remaining tokens are divided among `sharers` turns, of which this one is the first.
        """
        if not self.begun and (not plan.prompt or len(plan.prompt) > self.limits.max_prompt_tokens):
            size = len(plan.prompt) if plan.prompt is not None else "far too many"
            raise Refusal(
                f"the first prompt has {size} tokens, and data.max_prompt_tokens is "
                f"{self.limits.max_prompt_tokens}",
                "context_length_exceeded",
            )
        room = 0
        if plan.prompt is not None and self.has_turns_left:
            room = min(
                self._unclaimed() // sharers - _read_by(plan.prompt, plan.parent),
                self.limits.context_tokens - len(plan.prompt),
            )
        if self.begun or seed is not None:
            stream = derive_seed(self._seed, self.begun, seed or 0)
        else:
            stream = self._seed
        self.begun += room > 0
        self.truncated |= room <= 0
        most = {"max_new_tokens": min(room, sampling["max_new_tokens"])}
        draw = Draw(plan.prompt or Context([]), sampling | most, stream)
        dialogue = plan.ask if isinstance(plan.ask, Dialogue) else None
        turn = Turn(plan.ask, Reply(self._chat, draw, dialogue, tools), plan.parent, room)
        self._open.append(turn)
        return turn

    def record(self, turn: Turn, message: Message | None) -> None:
        """Closes a turn whose draw is done. It is dropped if it is empty or has no message."""
        self._open.remove(turn)
        if turn.draw.tokens and message is not None:
            turn.message = message
            self.turns.append(turn)
            self.spent += turn.cost
            self.truncated |= turn.draw.is_cut_off and len(turn.draw.tokens) >= turn.room
            self._public += "\n" + turn.reply.whole_text()

    def chains(self) -> list[list[Turn]]:
        """Returns the turns in runs, in each of which every turn extends the one before it."""
        chains: list[list[Turn]] = []
        for turn in self.turns:
            chain = next((chain for chain in chains if chain[-1] is turn.parent), [])
            if not chain:
                chains.append(chain)
            chain.append(turn)
        return chains


def _check_tokens(chat: Chat, tokens: list[int]) -> None:
    if not tokens or not 0 <= min(tokens) <= max(tokens) < chat.vocab_size:
        raise Refusal(f"a prompt must have tokens, and each must be below {chat.vocab_size}")


def _context_of(chat: Chat, tokens: list[int]) -> Context:
    _check_tokens(chat, tokens)
    if chat.vision and chat.vision.image_token in tokens:
        raise Refusal("the prompt has image tokens that belong to no image")
    return Context(tokens)


def prompt_of(chat: Chat, ask: Ask, limit: int) -> Context:
    """Returns the prompt of a request that extends no other."""
    if isinstance(ask, Dialogue):
        prompt = chat.prompt(ask, limit)
    else:
        prompt = (
            chat.encode(ask, [], limit, templated=False)
            if isinstance(ask, str)
            else _context_of(chat, ask)
        )
    _check_tokens(chat, prompt.tokens)
    return prompt
