"""This module defines the plain data that a driver exchanges with the built-in models."""

import functools
import json
import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

Floats = NDArray[np.float32]


@dataclass(frozen=True)
class PromptImage:
    """An image, resized for the model. It replaces `rows` x `columns` tokens from `start` on."""

    start: int
    rows: int
    columns: int
    pixels: bytes = field(repr=False)


@dataclass
class Prompt:
    tokens: list[int]
    """The tokens after the chat template has been applied."""
    row: int = 0
    """The row in the data, counted from 0. It is part of the seed of the prompt's samples."""
    answer: str = ""
    source: str = ""
    images: list[PromptImage] = field(default_factory=list)
    context_json: str = field(default="", repr=False)
    """What the rewards are told of the row."""

    @functools.cached_property
    def columns(self) -> dict[str, Any]:
        """The row's columns by name, apart from the prompt."""
        return dict(json.loads(self.context_json or "{}").get("columns", {}))


@dataclass
class Completion:
    prompt: int
    """The index of its prompt among the prompts of the request."""
    number: int
    """Its index among the completions of that prompt."""
    tokens: list[int]
    logprobs: Floats
    """The log-prob with which each token was sampled."""
    weight_version: int = 0
    stopped: bool = False
    """Whether the last token is a stop token."""
    stop_string: str = ""
    episode: "Episode | None" = None
    """With an episode, `tokens` and `logprobs` are those of all of its turns."""

    @property
    def truncated(self) -> bool:
        return not self.stopped and not self.stop_string


@dataclass
class Score:
    total: float
    """The weighted sum of the job's rewards, or NaN if the response has no score."""
    figures: dict[str, float]
    """Each reward's own score, by its name."""
    failure: str
    """The error of a reward that failed on this response, if `max_failures` allowed that."""
    text: str
    """The response as the rewards got it."""
    notes: dict[str, str] = field(default_factory=dict)
    """Any texts that the rewards returned, such as a judge's reasons, under "NAME/KEY"."""

    @property
    def scored(self) -> bool:
        return math.isfinite(self.total)


@dataclass
class Sequence:
    """A Sequence is a prefix, which gets no loss, and the tokens that follow it.

    Each field after `tokens` is None, has one value for each of those tokens, or is one value for
    all of them. Lists, arrays and tensors all serve. If adjacent sequences have the same prefix, a
    model computes it once.
    """

    prefix: Prompt | ArrayLike
    tokens: ArrayLike
    weights: ArrayLike | None = None
    """The loss weights, which include its normalization, such as 1 / the batch's tokens."""
    advantages: ArrayLike | None = None
    mask: ArrayLike | None = None
    """Where this is false, a token is only read. Its log-prob is 0, and it gets no loss."""
    old_logprobs: ArrayLike | None = None
    ref_logprobs: ArrayLike | None = None
    rollout_logprobs: ArrayLike | None = None
    """With these, the loss gets truncated importance weights."""
    old_values: ArrayLike | None = None
    returns: ArrayLike | None = None
    """Only a critic reads this and `old_values`."""


@dataclass
class Episode:
    """An Episode is a sample of several turns, as the job's `episode` keys describe them."""

    sequences: list[Sequence]
    """Each has its `mask` and `rollout_logprobs`. There are several if history was rewritten."""
    reply: str
    """The text of the model's last reply."""
    turns: int
    tool_calls: int
    tool_errors: int
    reward: float | None
    """What the environment or the program gave. It is part of the episode's Score."""
    reward_name: str
    failure: str
    """The error of an episode that failed, if episode.max_failures allowed that."""
    messages_json: str = field(repr=False)
    context_json: str = field(repr=False)

    @property
    def messages(self) -> list[dict[str, Any]]:
        return list(json.loads(self.messages_json))


@dataclass(frozen=True)
class Sampling:
    """All fields but the last two mean the same as the job's keys of those names."""

    samples_per_prompt: int
    max_new_tokens: int
    temperature: float
    top_p: float
    top_k: int
    min_p: float
    ignore_eos: bool
    stop: list[str]
    round: int
    """A further seed. By default, each request within a step gets the next number."""
    conversation: int
    """Requests with the same number, unless it is 0, go to the replica that has cached them."""


@dataclass(frozen=True)
class Loss:
    """The fields mean the same as the job's keys of those names.

    The further objective "linear" is the sum of weight * log-prob.
    """

    objective: str
    temperature: float
    clip_low: float
    clip_high: float
    dual_clip: float
    kl_coef: float
    entropy_coef: float
    importance_cap: float


@dataclass
class BackwardResult:
    """The two losses are weighted sums. The next three are means over the tokens with a weight."""

    pg_loss: float
    kl_loss: float
    clip_fraction: float
    ppo_kl: float
    entropy: float
    logprobs: list[Floats]


@dataclass
class ValueLossResult:
    loss: float
    clip_fraction: float


@dataclass
class UpdateResult:
    lr: float
    grad_norm: float
    """The norm of the gradient before it was clipped."""
    skipped: bool
    """Whether the gradient was not finite, so that the weights were left unchanged."""
