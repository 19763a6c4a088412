"""This module lets a driver train the job's model with its own algorithm."""

import json
from collections.abc import Callable, Iterable
from typing import Any

from rankherd._runtime import records
from rankherd._runtime.drills import PendingDrills
from rankherd._runtime.metrics import Metrics, plain_metrics
from rankherd._runtime.step import FIRST_VALIDATION_ROUND, Step
from rankherd.errors import InvalidJob
from rankherd.models import Critic, Frozen, Policy, Rewards, Rollout
from rankherd.samples import Loss, Prompt

_USUAL_IMPORTANCE_CAP = 2


class Dataset:
    """The Dataset has the tokenized prompts of the job's `data`, and the model's tokenizer."""

    def __init__(self, native: Any, prompts_per_step: int) -> None:
        self._native = native
        self._prompts_per_step = prompts_per_step
        self.stop_tokens: list[int] = native.stop_tokens()
        """The tokens at which the model's responses end. The tokenizer's EOS token is first."""

    def __len__(self) -> int:
        return int(self._native.size(False))

    def draw(self, count: int | None = None) -> list[Prompt]:
        """Returns the next training prompts, by default data.prompts_per_step of them."""
        wanted = self._prompts_per_step if count is None else count
        return records.prompts_of(self._native.draw(wanted))

    def validation(self) -> list[Prompt]:
        """Returns all prompts of data.validation."""
        return records.prompts_of(self._native.read(True, 0, self._native.size(True)))

    def encode(self, text: str) -> list[int]:
        """Returns a text's tokens. It applies no chat template, and adds no special tokens."""
        return list(self._native.encode([text])[0])

    def decode(self, tokens: Iterable[int]) -> str:
        """Returns the text of these tokens, without the special ones."""
        return str(self._native.decode([list(records.listed(tokens))])[0])


def _loss_of(settings: dict[str, Any]) -> Loss:
    grpo = settings["grpo"]
    names = ("objective", "clip_low", "clip_high", "dual_clip", "kl_coef", "entropy_coef")
    # A Python objective may want rollout_logprobs for itself, so those alone bring it no weights.
    usual_cap = 0 if ":" in grpo["objective"] else _USUAL_IMPORTANCE_CAP
    return Loss(
        **{name: grpo[name] for name in names},
        temperature=settings["rollout"]["temperature"],
        importance_cap=grpo.get("importance_cap", usual_cap),
    )


def _check_json(value: object, place: str) -> None:
    """Refuses what would come back from JSON as something else, such as a key that is a number."""
    if type(value) is dict:
        for key, item in value.items():
            if type(key) is not str:
                raise TypeError(f"{place} is stored as JSON, so its key {key!r} must be a str")
            _check_json(item, f"{place}[{key!r}]")
    elif type(value) is list:
        for index, item in enumerate(value):
            _check_json(item, f"{place}[{index}]")
    elif value is not None and not isinstance(value, str | int | float):
        raise TypeError(f"{place} is stored as JSON, so it cannot be a {type(value).__name__}")


class Training:
    """Training has the built-in models, and runs the loop around your step. It is `job.training`.

    A restart keeps the trained models, their optimizers, the position in the data, the step count
    and `state`. A step that depends on nothing else is repeated exactly.
    """

    def __init__(self, native: Any, settings: dict[str, Any], drills: PendingDrills) -> None:
        self._native = native
        self._settings = settings
        self._drills = drills
        self._step = Step(native, settings["log"])
        self.data = Dataset(native.data(), settings["data"]["prompts_per_step"])
        self.policy = Policy(native.policy(), self._step, _loss_of(settings))
        self.rollout = Rollout(native.rollout(), self._step, self.policy)
        self.rewards = Rewards(native.rewards(), self._step)
        self.total_steps: int = native.total_steps()
        stored = json.loads(native.state()) or {}
        self.state: dict[str, Any] = json.loads(stored.get("python", "{}"))
        """This is stored after each step and validation, as up to 1 MiB of JSON."""

    @property
    def reference(self) -> Frozen:
        """The model as it was before training."""
        if (native := self._native.reference()) is None:
            raise InvalidJob(
                "the driver needs the reference model, so grpo.kl_coef must be above 0"
            )
        return Frozen(native, self._step, "reference", self.policy.loss.temperature)

    @property
    def critic(self) -> Critic:
        if (native := self._native.critic()) is None:
            raise InvalidJob("the driver needs a critic, so the job needs `algorithm: ppo`")
        return Critic(native, self._step, self._settings["ppo"]["value_clip"])

    def frozen(self, name: str) -> Frozen:
        """Returns the model that the job lists under `frozen` with this name."""
        if (native := self._native.frozen(name)) is None:
            raise InvalidJob(f"the driver needs a model named '{name}' under `frozen`")
        return Frozen(native, self._step, name, self.policy.loss.temperature)

    def enter_phase(self, name: str) -> None:
        """Begins a phase of your own, whose time goes to the metric timing_s/NAME."""
        self._step.enter(name)

    def run(
        self,
        step: Callable[[int], Metrics | None],
        validate: Callable[[int], Metrics | None] | None = None,
    ) -> None:
        """Runs the remaining steps, with checkpoints and recovery, and then exports the model.

        Both functions take the step's number, from 1, and return metrics. `validate` runs after the
        steps that the job's `validation` keys select, where step 0 is before the training.
        Let them pass on Cancelled, which a model's
        method raises if the job has been asked to stop.
        """

        def run_step(number: int) -> str:
            self._step.begin()
            self._drills.begin_step(number)
            metrics = plain_metrics(step(number))
            return self._with_state(self._step.report() | {"metrics": metrics})

        def run_validation(number: int) -> str:
            self._step.begin(FIRST_VALIDATION_ROUND)
            metrics = plain_metrics(validate(number) if validate else None)
            return self._with_state({"metrics": metrics, "samples": self._step.validation_lines()})

        self._native.run(run_step, run_validation if validate else None)

    def _with_state(self, found: dict[str, Any]) -> str:
        _check_json(self.state, "training.state")
        return json.dumps(found | {"state": json.dumps(self.state)})
