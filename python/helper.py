"""This child process of the driver downloads the model, runs the tokenizer and reads the data."""

import base64
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

from rankherd._data.columns import Columns
from rankherd._data.demonstrations import DemonstrationSet
from rankherd._data.image_files import ImageFiles
from rankherd._data.prompts import Limits, PromptSet
from rankherd._data.read_once import read_once
from rankherd._data.scoring import ScoredTexts
from rankherd._data.tokenizer import Tokenizer
from rankherd._hosts.channel import Channel, InputError
from rankherd._hosts.pinned import is_in_job, pinned
from rankherd._hosts.reward_arguments import VERL_ANSWER

_DECODING_THREADS = 8


class Inputs:
    _tokenizer: Tokenizer

    def __init__(self, report: Callable[[str], None]) -> None:
        self._report = report
        self._sets: dict[str, PromptSet | DemonstrationSet] = {}
        self._scored: dict[str, ScoredTexts] = {}
        self._trains_with_answers = False
        self._map: Callable[..., Iterator[Any]] = map

    def load_tokenizer(self, model: str) -> list[int]:
        self._tokenizer = Tokenizer(Path(model))
        return self._tokenizer.stop_tokens()

    def load_prompts(
        self,
        split: str,
        files: list[str],
        data: dict[str, Any],
        answer_needed: str,
        columns_needed: dict[str, str],
        vision: dict[str, int] | None,
        **limits: Any,
    ) -> dict[str, Any]:
        images = None
        image_files = ImageFiles(split) if vision and is_in_job() else None
        if vision:
            # These modules are imported late because they load slowly and only images need them.
            from rankherd._data.image_prompts import ImagePrompts
            from rankherd._data.images import Vision

            locate = image_files.locate if image_files else pinned
            images = ImagePrompts(Vision(**vision), self._tokenizer, locate)
            self._map = ThreadPoolExecutor(_DECODING_THREADS).map
        columns = Columns(data, answer_needed, reads_images=images is not None)
        prompts = PromptSet(self._tokenizer, data, columns, Limits(**limits), images)

        def read() -> None:
            prompts.read([Path(file) for file in files], self._report, split == "data.train")
            if image_files:
                image_files.seal()

        read_once(split, prompts, read)
        # A reward that reads the answer may be written to accept rows without one. But if the
        # training data has answers, a split without any is almost certainly a mistake.
        reward = columns_needed.pop(VERL_ANSWER, None)
        self._trains_with_answers |= split == "data.train" and prompts.has_answers
        if len(prompts) and reward and self._trains_with_answers and not prompts.has_answers:
            raise InputError(
                f"{reward} reads the answer, which data.train has and {split} lacks; "
                f"give its rows a column '{data['answer_key']}'"
            )
        if len(prompts):
            columns.check_reward_columns(prompts.column_names, columns_needed, split)
        return self._keep(split, prompts)

    def load_demonstrations(
        self, split: str, files: list[str], data: dict[str, Any], **limits: Any
    ) -> dict[str, Any]:
        rows = DemonstrationSet(self._tokenizer, data, Limits(**limits))
        read_once(split, rows, lambda: rows.read([Path(file) for file in files], self._report))
        return self._keep(split, rows)

    def _keep(self, split: str, prompts: PromptSet | DemonstrationSet) -> dict[str, Any]:
        self._sets[split] = prompts
        return {
            "prompts": len(prompts),
            "checksum": prompts.checksum,
            "own_template": prompts.own_template,
            "overlong": prompts.overlong,
            "longest": prompts.longest,
            "notices": prompts.notices,
        }

    def check_vocabulary(self, reader: str, model: str, vocab_size: int) -> None:
        """Checks a model that reads the policy's token ids: each must mean the same to both."""
        own = Tokenizer(Path(model)).vocabulary()
        for text, token in sorted(self._tokenizer.vocabulary().items(), key=lambda item: item[1]):
            if own.get(text) != token or token >= vocab_size:
                raise InputError(
                    f"{reader} needs the policy's vocabulary, and {model} does not have {text!r} "
                    f"as token {token}"
                )

    def load_reward_model(self, role: str, model: str, **settings: Any) -> None:
        """Also tries the first prompt of each split, to find a template that cannot take it."""
        self._scored[role] = ScoredTexts(Path(model), **settings)
        for prompts in self._sets.values():
            first = prompts.get(0)
            self._scored[role].encode(first["row"], first["context"], ["."], [""])

    def encode_for_scoring(self, role: str, **group: Any) -> list[list[int]]:
        return self._scored[role].encode(**group)

    def prompts(self, split: str, indices: list[int]) -> list[dict[str, Any]]:
        return list(self._map(self._sets[split].get, indices))

    def encode(self, texts: list[str]) -> list[list[int]]:
        return [self._tokenizer.encode(text, templated=True) for text in texts]

    def decode(self, sequences: list[list[int]]) -> list[str]:
        return self._tokenizer.decode(sequences)

    def token_texts(self) -> list[str]:
        return [base64.b64encode(text).decode() for text in self._tokenizer.token_texts()]


def download(channel: Channel, name: str, revision: str, weights: bool) -> str:
    # The hub module is imported late because it loads slowly and a local model does not need it.
    from rankherd._data import hub

    return hub.download(name, revision, weights, channel.progress)


def main() -> None:
    channel = Channel()
    inputs = Inputs(channel.progress)
    channel.serve(
        {
            "download": partial(download, channel),
            "load_tokenizer": inputs.load_tokenizer,
            "load_prompts": inputs.load_prompts,
            "load_demonstrations": inputs.load_demonstrations,
            "check_vocabulary": inputs.check_vocabulary,
            "load_reward_model": inputs.load_reward_model,
            "encode_for_scoring": inputs.encode_for_scoring,
            "prompts": inputs.prompts,
            "encode": inputs.encode,
            "decode": inputs.decode,
            "token_texts": inputs.token_texts,
        }
    )


if __name__ == "__main__":
    main()
