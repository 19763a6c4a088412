"""Step notes what a Python algorithm does in the current step, so that it need not report that."""

from typing import Any

import numpy as np

from rankherd.samples import Completion, Episode, Prompt, Score

_SHOWN_PROMPTS = 2
_SHOWN_PROMPT_TOKENS = 512
# A validation's requests get other seeds than those of the step before it.
FIRST_VALIDATION_ROUND = 1 << 20


def _episode_fields(episode: Episode | None) -> dict[str, Any]:
    if episode is None:
        return {}
    sequences = [
        {"prompt_ids": own.prefix.tokens, "response_ids": own.tokens}
        | {"response_mask": np.asarray(own.mask, int).tolist()}
        for own in episode.sequences
        if isinstance(own.prefix, Prompt)
    ]
    further = {"further_sequences": sequences[1:]} if sequences[1:] else {}
    return {"messages": episode.messages, **(sequences[0] if sequences else {}), **further}


class Step:
    def __init__(self, training: Any, keeps_samples: bool) -> None:
        self._training = training
        self._keeps_samples = keeps_samples
        self.begin()

    def begin(self, first_round: int = 0) -> None:
        self.phase = ("", "")
        self.round = first_round
        self.generated_tokens = 0
        self.trained_tokens = 0
        self.skipped: list[bool] = []
        self._samples: list[dict[str, Any]] = []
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
            if self._keeps_samples:
                self._samples.append(
                    {
                        "row": prompt.row,
                        "sample": completion.number,
                        "prompt_ids": prompt.tokens,
                        "response_ids": completion.tokens,
                        "response": score.text,
                        "reward": score.total if score.scored else None,
                        "weight_version": completion.weight_version,
                    }
                    | _episode_fields(completion.episode)
                )

    def report(self) -> dict[str, Any]:
        """Returns most of what RunPythonStep() in bindings/training.cc reads."""
        ends = [prompt.tokens[-_SHOWN_PROMPT_TOKENS:] for prompt, _ in self._shown]
        texts = self._training.data().decode(ends) if ends else []
        return {
            "tokens": self.generated_tokens or self.trained_tokens,
            "samples": self._samples,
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
