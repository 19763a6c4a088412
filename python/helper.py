"""The helper process of a driver: the hub, the tokenizer and the data."""

from functools import partial
from pathlib import Path
from typing import Any

from rankherd.channel import Channel
from rankherd.columns import Columns
from rankherd.prompts import Limits, PromptSet
from rankherd.tokenizer import Tokenizer


class Inputs:
    _tokenizer: Tokenizer

    def __init__(self) -> None:
        self._sets: dict[str, PromptSet] = {}

    def load_tokenizer(self, model: str) -> list[int]:
        self._tokenizer = Tokenizer(Path(model))
        return self._tokenizer.stop_tokens()

    def load_prompts(
        self, split: str, files: list[str], data: dict[str, Any], answer_needed: str, **limits: int
    ) -> dict[str, int]:
        prompts = PromptSet(self._tokenizer, data, Columns(data, answer_needed), Limits(**limits))
        prompts.read([Path(file) for file in files])
        self._sets[split] = prompts
        return {"prompts": len(prompts), "overlong": prompts.overlong, "longest": prompts.longest}

    def prompts(self, split: str, indices: list[int]) -> list[dict[str, Any]]:
        return [self._sets[split].get(index) for index in indices]

    def decode(self, sequences: list[list[int]]) -> list[str]:
        return self._tokenizer.decode(sequences)


def download(channel: Channel, name: str, revision: str, weights: bool) -> str:
    # Slow to import, and a local model does without it.
    from rankherd import hub

    return hub.download(name, revision, weights, channel.progress)


def main() -> None:
    channel = Channel()
    inputs = Inputs()
    channel.serve(
        {
            "download": partial(download, channel),
            "load_tokenizer": inputs.load_tokenizer,
            "load_prompts": inputs.load_prompts,
            "prompts": inputs.prompts,
            "decode": inputs.decode,
        }
    )


if __name__ == "__main__":
    main()
