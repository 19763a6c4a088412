"""This module describes a finished episode, for the driver and for the rewards."""

import json
from typing import Any

from rankherd._conversations.chat import Chat, Picture
from rankherd._conversations.episode import Episode, Failure
from rankherd._conversations.redaction import Redactor
from rankherd._conversations.transcript import Turn

# C++ reads JSON's integers only up to this many digits. Longer ones become strings.
_MAX_DIGITS = 18


def _turn_messages(chains: list[list[Turn]], pictures: list[Picture]) -> list[dict[str, Any]]:
    """Returns the Turn messages, and adds the images that they number to `pictures`."""
    messages = []
    for chain in chains:
        for before, turn in zip([None, *chain], chain, strict=False):
            prompt = turn.draw.prompt
            for _, picture in prompt.images:
                if picture not in pictures:
                    pictures.append(picture)
            messages.append(
                {
                    "continues": before is not None,
                    "tokens": prompt.tokens[len(before.end) if before else 0 :],
                    "images": [own.at(start, pictures.index(own)) for start, own in prompt.images],
                    "completion": turn.draw.completion(),
                }
            )
    return messages


def context_of(episode: Episode, chat: Chat) -> dict[str, Any]:
    """Returns what _hosts/reward_arguments.py reads of an episode."""
    turns = episode.transcript.turns
    messages = turns[-1].messages() if turns else []
    opening = turns[0].messages()[:-1] if turns else []
    # A program may have rewritten the first messages, which then belong to the completion.
    if messages[: len(opening)] != opening:
        opening = []
    responses = [c[-1].end.tokens[len(c[0].draw.prompt) :] for c in episode.transcript.chains()]
    return {
        "opening": opening,
        "completion": messages[len(opening) :],
        "ids": [token for response in responses for token in response],
        "text": "\n".join(chat.tokenizer.decode(responses)),
        "verl_turns": 2 * len(turns),
        "reward": episode.reward,
        "grades": {},
    }


def summary_of(failure: Failure, row: int) -> str:
    turn = f"after turn {failure.turn}" if failure.turn else "before its first turn"
    return f"{failure.what} on row {row}, {turn}: {failure.cause}"


def error_of(failure: Failure, row: int) -> dict[str, Any]:
    """Returns an Error message of proto/rankherd/v1/error.proto."""
    remedy = "Raise episode.timeout, bound its work" if failure.cause.late else "Fix it"
    stack = {"traceback": failure.cause.stack} if failure.cause.stack else {}
    return {
        "kind": "REWARD_FAILED",
        "summary": summary_of(failure, row),
        "hint": f"{remedy}, or raise episode.max_failures.",
        "evidence": {"row": row, "turn": failure.turn, **stack},
    }


def episode_message(
    episode: Episode, context: dict[str, Any], row: int, redactor: Redactor
) -> dict[str, Any]:
    """Returns an Episode message of proto/rankherd/wire/conversation.proto."""
    transcript = episode.transcript
    pictures: list[Picture] = []
    turns = _turn_messages(transcript.chains(), pictures)
    messages = json.loads(
        json.dumps(context["opening"] + context["completion"]),
        parse_int=lambda digits: int(digits) if len(digits) <= _MAX_DIGITS else digits,
        parse_constant=str,
    )
    return {
        "turns": turns,
        "pixels": [picture.pixels for picture in pictures],
        "truncated": transcript.truncated,
        "messages_json": json.dumps(messages, ensure_ascii=False),
        "reply": transcript.turns[-1].message["content"] if turns else "",
        "context_json": json.dumps(context, ensure_ascii=False),
        "length": transcript.spent,
        "tool_calls": episode.tool_calls,
        "tool_errors": episode.tool_errors,
        "reward_name": episode.reward_name,
        "failure": redactor.redact(summary_of(episode.failure, row)) if episode.failure else "",
        **({} if episode.reward is None else {"reward": episode.reward}),
    }
