"""Step notes what a Python algorithm does in the current step, so that it need not report that."""

import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from rankherd.samples import Completion, Episode, Prompt, Score

_SHOWN_PROMPTS = 2
_SHOWN_PROMPT_TOKENS = 512
# A validation's requests get other seeds than those of the step before it.
FIRST_VALIDATION_ROUND = 1 << 20


def _episode_tokens(episode: Episode | None) -> dict[str, Any]:
    if episode is None:
        return {}
    sequences = [
        {"prompt_ids": own.prefix.tokens, "response_ids": own.tokens}
        | {"response_mask": np.asarray(own.mask, int).tolist()}
        for own in episode.sequences
        if isinstance(own.prefix, Prompt)
    ]
    further = {"further_sequences": sequences[1:]} if sequences[1:] else {}
    return (sequences[0] if sequences else {}) | further


class _Scored(NamedTuple):
    prompt: Prompt
    completion: Completion
    score: Score

    def line(self, prompt_text: str, with_tokens: bool) -> dict[str, Any]:
        """Returns the sample with its fields in the order of recipes/rl/sample_lines.cc."""
        prompt, completion, score = self
        stop = "length" if completion.truncated else "string" if completion.stop_string else "eos"
        line = {
            "row": prompt.row,
            "sample": completion.number,
            "source": prompt.source,
            "reward": score.total if score.scored else None,
            "prompt": prompt_text,
            "response": score.text,
            "answer": prompt.answer,
            "stop": stop,
            "rewards": score.figures,
            "notes": score.notes,
            "weight_version": completion.weight_version,
            **({"failure": score.failure} if score.failure else {}),
            **({"messages": completion.episode.messages} if completion.episode else {}),
        }
        tokens = {"prompt_ids": prompt.tokens, "response_ids": completion.tokens}
        return line | tokens | _episode_tokens(completion.episode) if with_tokens else line


def _best_and_worst(samples: list[_Scored]) -> Iterator[_Scored]:
    for _, own in itertools.groupby(samples, lambda sample: sample.prompt.row):
        ranked = sorted(own, key=lambda one: one.score.total if one.score.scored else -math.inf)
        yield from [ranked[-1], ranked[0]][: len(ranked)]


class Step:
    """`log` has the job's keys of that section."""

    def __init__(self, training: Any, log: dict[str, Any]) -> None:
        self._training = training
        self._keeps_samples: bool = log["samples"]
        self._few: int = log["few_samples"]
        self.begin()

    def begin(self, first_round: int = 0) -> None:
        self.phase = ("", "")
        self.round = first_round
        self.generated_tokens = 0
        self.trained_tokens = 0
        self.skipped: list[bool] = []
        self._samples: list[_Scored] = []
        self._shown: list[tuple[Prompt, Score]] = []

    def enter(self, phase: str, timing: str = "") -> None:
        if (phase, timing) != self.phase:
            self._training.enter_phase(phase, timing)
            self.phase = (phase, timing)

    def note_scores(
        self, prompts: list[Prompt], completions: list[Completion], scores: list[Score]
    ) -> None:
        for completion, score in zip(completions, scores, strict=True):
            prompt = prompts[completion.prompt]
            if completion.number == 0 and len(self._shown) < _SHOWN_PROMPTS:
                self._shown.append((prompt, score))
            self._samples.append(_Scored(prompt, completion, score))

    def _lines(self, samples: list[_Scored], with_tokens: bool) -> list[dict[str, Any]]:
        prompts = {id(sample.prompt): sample.prompt.tokens for sample in samples}
        decoded = self._training.data().decode(list(prompts.values())) if prompts else []
        texts = dict(zip(prompts, decoded, strict=True))
        return [sample.line(texts[id(sample.prompt)], with_tokens) for sample in samples]

    def validation_lines(self) -> list[dict[str, Any]]:
        return self._lines(self._samples, self._keeps_samples)

    def report(self) -> dict[str, Any]:
        """Returns most of what RunPythonStep() in bindings/training.cc reads."""
        ends = [prompt.tokens[-_SHOWN_PROMPT_TOKENS:] for prompt, _ in self._shown]
        texts = self._training.data().decode(ends) if ends else []
        few = list(itertools.islice(_best_and_worst(self._samples), self._few))
        return {
            "tokens": self.generated_tokens or self.trained_tokens,
            "samples": self._lines(self._samples, True) if self._keeps_samples else [],
            "few_samples": self._lines(few, False),
            "no_update": "its gradient was not finite"
            if self.skipped and all(self.skipped)
            else "",
            "shown": [
                {
                    "prompt": text,
                    "response": score.text,
                    "reward": score.total if score.scored else None,
                }
                for text, (_, score) in zip(texts, self._shown, strict=True)
            ],
        }
