"""This module turns a prompt and its responses into the tokens that a reward model reads."""

import json
from datetime import datetime
from pathlib import Path
from typing import Any

from rankherd._data.chat_template import ChatTemplate
from rankherd._data.columns import IMAGE_MARK, Messages, as_messages
from rankherd._data.tokenizer import Tokenizer
from rankherd._hosts.channel import InputError


def _without_marks(messages: Messages) -> Messages:
    return [turn | {"content": turn["content"].replace(IMAGE_MARK, "")} for turn in messages]


def _without_images(prompt: str | Messages) -> str | Messages:
    return prompt.replace(IMAGE_MARK, "") if isinstance(prompt, str) else _without_marks(prompt)


class ScoredTexts:
    """ScoredTexts uses the reward model's own tokenizer and chat template, and not the policy's.

    `data` is the job's `data` section, and `date` is the time that the template sees.
    `has_images` says whether the policy reads images, whose places the prompts then mark.
    """

    def __init__(
        self, folder: Path, vocab_size: int, data: dict[str, Any], date: str, has_images: bool
    ) -> None:
        self._has_images = has_images
        self._tokenizer = Tokenizer(folder)
        self._vocab_size = vocab_size
        self._has_template = bool(self._tokenizer.chat_templates())
        self._text_is_chat = self._has_template and data["chat_template"] != "none"
        self._template = ChatTemplate(
            self._tokenizer,
            None,
            {"add_generation_prompt": False},
            datetime.fromisoformat(date),
            data.get("system_prompt"),
        )
        self._continues = bool(data["chat_template_kwargs"].get("continue_final_message"))

    def encode(
        self, row: int, context: str, responses: list[str], episodes: list[str]
    ) -> list[list[int]]:
        """`context` is the JSON that Columns.context() makes of the prompt's row.

        `episodes` has each response's Episode::context_json, or "" if it is not an episode.
        """
        fields = json.loads(context)
        prompt = fields.get("truncated_prompt", fields["prompt"])
        if self._has_images:
            prompt = _without_images(prompt)
        sequences = [
            self._encode_episode(f"row {row}", json.loads(episode))
            if episode
            else self._encode(f"row {row}", prompt, response)
            for response, episode in zip(responses, episodes, strict=True)
        ]
        if (largest := max(map(max, sequences))) >= self._vocab_size:
            raise InputError(
                f"row {row}: the reward model's tokenizer gives token {largest}, "
                f"and the model has only {self._vocab_size}"
            )
        return sequences

    def _encode(self, place: str, prompt: str | Messages, response: str) -> list[int]:
        if isinstance(prompt, str) and not self._text_is_chat:
            return self._tokenizer.encode(prompt + response, templated=False)
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        if self._continues and messages[-1]["role"] == "assistant":
            messages, response = messages[:-1], messages[-1]["content"] + response
        return self._encode_messages(place, [*messages, {"role": "assistant", "content": response}])

    def _encode_episode(self, place: str, episode: dict[str, Any]) -> list[int]:
        messages = as_messages(episode["opening"] + episode["completion"]) or []
        return self._encode_messages(place, _without_marks(messages))

    def _encode_messages(self, place: str, messages: Messages) -> list[int]:
        if not self._has_template:
            raise InputError(
                f"{place}: the prompt is a list of messages, and the reward model has no chat "
                "template; put a chat_template.jinja into its folder"
            )
        text = self._template.render_at(f"{place}, for the reward model", messages)
        return self._tokenizer.encode(text, templated=True)
