"""The helper process of a driver: the hub, the tokenizer and the data."""

from functools import partial
from pathlib import Path
from typing import Any

from rankherd.channel import Channel
from rankherd.prompts import PromptSet
from rankherd.tokenizer import Tokenizer


class Inputs:
    _tokenizer: Tokenizer
    _prompts: PromptSet

    def load(
        self, model: str, data: dict[str, Any], answer_needed: str, vocab_size: int
    ) -> dict[str, Any]:
        self._tokenizer = Tokenizer(Path(model))
        self._prompts = PromptSet(self._tokenizer, data, answer_needed, vocab_size)
        return {
            "stop_tokens": self._tokenizer.stop_tokens(),
            "prompts": len(self._prompts),
            "overlong": self._prompts.overlong,
            "longest": self._prompts.longest,
        }

    def prompts(self, indices: list[int]) -> list[dict[str, Any]]:
        return [self._prompts.get(index) for index in indices]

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
            "load": inputs.load,
            "prompts": inputs.prompts,
            "decode": inputs.decode,
        }
    )


if __name__ == "__main__":
    main()
