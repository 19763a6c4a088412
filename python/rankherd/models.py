"""This module presents each built-in model as one object, however many ranks it has.

A call's answer does not depend on the job's layout. Each call also begins its phase of the step,
which status, errors and the `timing_s` metrics show. Use these classes only on the main thread.
"""

import os
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

from rankherd._runtime import records
from rankherd._runtime.step import Step
from rankherd.futures import Future
from rankherd.samples import (
    BackwardResult,
    Completion,
    Floats,
    Loss,
    Prompt,
    Sampling,
    Score,
    Sequence,
    UpdateResult,
    ValueLossResult,
)


class Frozen:
    """A Frozen model is the reference, or one that the job lists under `frozen`."""

    def __init__(self, native: Any, step: Step, name: str, temperature: float) -> None:
        self._native = native
        self._step = step
        self._name = name
        self._temperature = temperature

    def logprobs(
        self, sequences: Iterable[Sequence], temperature: float | None = None
    ) -> Future[list[Floats]]:
        """Gives each sequence's log-probs. The temperature is rollout.temperature by default."""
        self._step.enter(self._name)
        divisor = self._temperature if temperature is None else temperature
        native = self._native.logprobs(records.native_sequences(sequences), divisor)
        return Future(native, records.arrays_of)


class _Trained:
    _timing: str

    def __init__(self, native: Any, step: Step) -> None:
        self._native = native
        self._step = step

    @property
    def version(self) -> int:
        """The number of updates so far, including those before a restart."""
        return int(self._native.version())

    @property
    def scheduled_lr(self) -> float:
        """The learning rate that the job's `optimizer` keys give for the current step."""
        return float(self._native.scheduled_lr())

    def update(self, lr: float | None = None, scale: float = 1) -> UpdateResult:
        """Waits for the stored gradient, multiplies it by `scale`, and applies it with AdamW."""
        self._step.enter("train", self._timing)
        result = UpdateResult(**self._native.update(lr, scale))
        self._step.skipped.append(result.skipped)
        return result

    def _forward_phase(self, name: str) -> None:
        # A fault elsewhere lets the training phase finish, so a step stays in it once it is there.
        self._step.enter("train" if self._step.phase[0] == "train" else name, name)


class Policy(_Trained):
    """The Policy is the model under training."""

    _timing = "update_actor"

    def __init__(self, native: Any, step: Step, loss: Loss) -> None:
        super().__init__(native, step)
        self.loss = loss
        """The loss that the job's keys describe."""

    def logprobs(
        self, sequences: Iterable[Sequence], temperature: float | None = None
    ) -> Future[list[Floats]]:
        """Gives each sequence's log-probs. The temperature is rollout.temperature by default."""
        self._forward_phase("logprobs")
        divisor = self.loss.temperature if temperature is None else temperature
        native = self._native.logprobs(records.native_sequences(sequences), divisor)
        return Future(native, records.arrays_of)

    def backward(
        self, sequences: Iterable[Sequence], accumulate: bool = False, **changes: Any
    ) -> Future[BackwardResult]:
        """Computes the gradient of `self.loss`, with any `changes` to its fields.

        The gradient replaces the stored one, or with `accumulate` is added to it.
        """
        natives = records.native_sequences(sequences)
        is_linear = changes.get("objective") == "linear"
        if is_linear:
            changes = {"kl_coef": 0, "entropy_coef": 0} | changes
        for index, native in enumerate(natives):
            if native.tokens and not (native.weights and (is_linear or native.advantages)):
                raise ValueError(
                    f"sequence {index} needs `weights` and `advantages`, or it has no gradient; "
                    "to imitate its tokens, make the advantages 1"
                )
        loss = replace(self.loss, **changes)
        self._step.enter("train", self._timing)
        self._step.trained_tokens += sum(len(n.prefix.tokens) + len(n.tokens) for n in natives)

        def convert(result: dict[str, Any]) -> BackwardResult:
            return BackwardResult(logprobs=records.arrays_of(result.pop("logprobs")), **result)

        return Future(self._native.backward(natives, loss, accumulate), convert)

    def differentiate(
        self,
        sequences: Iterable[Sequence],
        loss: Callable[[list[Any]], Any],
        accumulate: bool = False,
        temperature: float | None = None,
    ) -> float:
        """Works like backward() for any loss, at the price of one more forward pass.

        `loss` gets a torch tensor of log-probs for each sequence, and returns a scalar tensor. This
        returns its value. The sequences need only a prefix, tokens and perhaps a mask. Any
        parameters of your own in the loss get their gradients too.
        """
        import torch

        plain = [Sequence(own.prefix, own.tokens, mask=own.mask) for own in sequences]
        divisor = self.loss.temperature if temperature is None else temperature
        arrays = self.logprobs(plain, divisor).get()
        logprobs = [torch.from_numpy(array).requires_grad_() for array in arrays]
        value = loss(logprobs)
        if not torch.is_tensor(value) or value.numel() != 1 or not value.isfinite():
            raise ValueError(f"the loss must be one finite number in a tensor, not {value!r:.80}")
        if value.requires_grad:
            value.backward()
        if all(own.grad is None for own in logprobs):
            raise ValueError("the loss does not depend on the log-probs")
        slopes = [0 if own.grad is None else own.grad for own in logprobs]
        linear = [replace(own, weights=slope) for own, slope in zip(plain, slopes, strict=True)]
        self.backward(linear, accumulate, objective="linear", temperature=divisor).get()
        return float(value.item())

    def export(self, folder: str | os.PathLike[str]) -> None:
        """Writes the model in Hugging Face's format, on the node of rank 0."""
        self._native.export(os.fspath(folder))


class Critic(_Trained):
    """The Critic is the value model of a job with `algorithm: ppo`."""

    _timing = "update_critic"

    def __init__(self, native: Any, step: Step, value_clip: float) -> None:
        super().__init__(native, step)
        self._value_clip = value_clip

    def values(self, sequences: Iterable[Sequence]) -> Future[list[Floats]]:
        """Gives, for each token, the value of the state in which it was chosen."""
        self._forward_phase("values")
        return Future(self._native.values(records.native_sequences(sequences)), records.arrays_of)

    def backward(
        self, sequences: Iterable[Sequence], accumulate: bool = False
    ) -> Future[ValueLossResult]:
        """Computes the gradient of PPO's value loss. The sequences need `weights` and `returns`."""
        natives = records.native_sequences(sequences)
        self._step.enter("train", self._timing)
        native = self._native.backward(natives, self._value_clip, accumulate)
        return Future(native, lambda result: ValueLossResult(**result))


class Rollout:
    """The Rollout is the inference engine that samples completions."""

    def __init__(self, native: Any, step: Step, policy: Policy) -> None:
        self._native = native
        self._step = step
        self._policy = policy
        self._version: int | None = None
        self.sampling = Sampling(**native.job_sampling())
        """The settings that the job's keys describe."""

    def sync(self, in_flight: bool = False) -> None:
        """Gives the rollout the policy's current weights, once all earlier requests have finished.

        With `in_flight` and `placement: separate`, unfinished requests get them between two tokens.
        """
        self._step.enter("sync", "update_weights")
        self._native.sync(in_flight)
        self._version = self._policy.version

    def generate(
        self, prompts: Iterable[Prompt], sync: bool = True, **changes: Any
    ) -> Future[list[Completion]]:
        """Samples the completions of the first prompt, then those of the second, and so on.

        It uses `self.sampling` with any `changes` to its fields. If the policy has been updated, it
        first calls sync(), unless `sync` is false. The result is the same in every run.
        """
        return self._request(self._native.generate, list(prompts), sync, changes)

    def run_episodes(
        self, prompts: Iterable[Prompt], sync: bool = True, **changes: Any
    ) -> Future[list[Completion]]:
        """Works like generate(), but runs the job's `episode` for each sample."""
        return self._request(self._native.run_episodes, list(prompts), sync, changes)

    def submit(self, prompt: Prompt, sync: bool = True, **changes: Any) -> Future[list[Completion]]:
        """Works like generate() for one prompt, but joins the running batch at once."""

        def send(prompts: list[Prompt], sampling: Sampling) -> Any:
            return self._native.submit(prompts[0], sampling)

        return self._request(send, [prompt], sync, changes)

    def _request(
        self, send: Callable[..., Any], prompts: list[Prompt], sync: bool, changes: dict[str, Any]
    ) -> Future[list[Completion]]:
        sampling = replace(replace(self.sampling, round=self._step.round), **changes)
        self._step.round += 1
        if self._version is None or (sync and self._version != self._policy.version):
            self.sync()
        self._step.enter("generate", "gen")

        def convert(found: list[dict[str, Any]]) -> list[Completion]:
            completions = records.completions_of(found)
            for completion in completions:
                self._step.generated_tokens += len(prompts[completion.prompt].tokens)
                self._step.generated_tokens += len(completion.tokens)
            return completions

        return Future(send(prompts, sampling), convert)


class Rewards:
    """Rewards runs the functions and models that the job lists under `reward`."""

    def __init__(self, native: Any, step: Step) -> None:
        self._native = native
        self._step = step

    def score(
        self, prompts: Iterable[Prompt], completions: Iterable[Completion]
    ) -> Future[list[Score]]:
        """Gives a score for each completion. The completions of a prompt must be adjacent."""
        asked, answered = list(prompts), list(completions)
        self._step.enter("score", "reward")

        def convert(found: list[dict[str, Any]]) -> list[Score]:
            scores = records.scores_of(found)
            self._step.note_scores(asked, answered, scores)
            return scores

        return Future(self._native.score(asked, answered), convert)
