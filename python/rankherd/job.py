"""This module defines Job, which is a driver's handle to its running job."""

import functools
import inspect
import json
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rankherd._runtime.code import Code
from rankherd._runtime.drills import PendingDrills, inject
from rankherd._runtime.metrics import Metrics, plain_metrics
from rankherd._runtime.values import own_place, to_message, to_parts
from rankherd.actor import Actor
from rankherd.errors import InvalidJob
from rankherd.gang import Gang, GangOptions, Ranks
from rankherd.group import group_of_gang

if TYPE_CHECKING:
    from rankherd.training import Training


class Job:
    """The function that the job key `driver` names gets a Job. The job succeeds when it returns."""

    def __init__(self, native: Any, code: Code) -> None:
        self._native = native
        self._code = code
        found = json.loads(native.describe())
        self.id: str = found["id"]
        self.arguments: dict[str, Any] = found["arguments"]
        """The job key `arguments`."""
        self.settings: dict[str, Any] = found["settings"]
        """The job's keys with their defaults, as nested dicts. A key that is null is left out."""
        # Protobuf writes a 64-bit integer as text.
        self.settings["seed"] = int(self.settings["seed"])
        self.folder = Path(found["folder"])
        """The run folder, which every node can see."""
        self.resumes: bool = found["resumes"]
        """Whether the job was started with --resume."""
        self.attempt: int = found["attempt"]
        """How often the driver has been restarted after a fault."""
        self.last_error: dict[str, Any] | None = found["last_error"]
        """The fault that ended the previous attempt, as in errors.jsonl."""
        self.finished_before: int = found["finished_steps"]
        """The last step that the controller had seen finish when this driver started."""
        self._drills = PendingDrills(found["drills"])
        self._step = 0

    def spawn(
        self, name: str | GangOptions, actor: type[Actor], /, *args: Any, **kwargs: Any
    ) -> Gang:
        """Starts a worker in each slot that the job reserves under this name in `workers`.

        Each worker constructs `actor` with the other arguments, and this waits for all of them.
        After a fault, spawn the same gangs in the same order.
        """
        if not isinstance(actor, type) or not issubclass(actor, Actor):
            raise TypeError(
                f"spawn() takes a class that derives from rankherd.Actor, not {actor!r}"
            )
        if "<locals>" in actor.__qualname__:
            raise TypeError(f"workers import {actor.__name__}, so define it at the top level")
        if inspect.iscoroutinefunction(actor.bequeath):
            raise TypeError(f"{actor.__name__}.bequeath cannot be async")
        options = GangOptions(name) if isinstance(name, str) else name
        pickled = [bytearray(part) for part in to_parts((actor, args, kwargs))]
        native = self._native.spawn(
            options.name,
            options.reservation,
            options.slots,
            options.slotless_size,
            options.spread,
            options.max_restarts,
        )
        members = [(options.name, rank) for rank in range(native.size)]
        self._native.create_group(group_of_gang(options.name), members)
        seconds = float(self.settings["timeouts"]["progress"].removesuffix("s"))
        config = to_message(to_parts((self._code, options.name, own_place(), seconds, pickled)), 0)
        native.send("", 0, [config] * native.size, True).get()
        return Gang(native, options.name, actor, self._drills)

    def create_group(self, name: str, members: Iterable[Ranks]) -> None:
        """Creates a collective group of actors from any gangs, such as `[*trainers, server[0]]`.

        A member's rank in the group is its place in this list. It joins with Actor.join_group().
        """
        ranks = [(some._gang.name, rank) for some in members for rank in some._ranks]
        self._native.create_group(name, ranks)

    @functools.cached_property
    def training(self) -> "Training":
        """The built-in models of a job that has a `model`, and the loop that trains them."""
        from rankherd.training import Training

        if (native := self._native.training()) is None:
            raise InvalidJob("the driver trains a model, and the job has no `model`")
        return Training(native, self.settings, self._drills)

    def steps(self, first: int = 1) -> Iterator[int]:
        """Begins each step from `first` to the job's `steps`, and yields its number.

        Status and errors show the step. End each with finish_step().
        """
        if self.settings["model"]:
            raise InvalidJob("a job with a `model` takes its steps through job.training.run()")
        for step in range(first, self.settings["steps"] + 1):
            self._step = step
            self._native.set_phase(self._step, "step")
            self._drills.begin_step(self._step)
            inject(self._drills.take("driver", range(1)), 0)
            yield self._step

    def enter_phase(self, name: str) -> None:
        """Names the part of the step that begins now, for status and errors."""
        if self.settings["model"]:
            self.training.enter_phase(name)
        else:
            self._native.set_phase(self._step, name)

    def finish_step(self, metrics: Metrics | None = None) -> None:
        """Writes the current step's line of metrics.jsonl, and shows it wherever metrics go.

        A driver's first call deletes any lines from that step on.
        """
        if self._step == 0:
            raise RuntimeError("finish_step() belongs in a loop over job.steps()")
        line = json.dumps(plain_metrics(metrics))
        self._native.finish_step(self._step, self.settings["steps"], line)

    def say(self, line: object) -> None:
        """Shows a line in the terminal that follows the job. print() writes to the log."""
        self._native.say(str(line))

    def locate(self, path: str | os.PathLike[str]) -> Path:
        """Returns where to read one of the job's `files`, given its path as in the job file."""
        return Path(self._native.locate(os.fspath(path)))

    @property
    def stop_requested(self) -> bool:
        """Whether a job with `saves_on_request` should save, call mark_resumable() and end."""
        return bool(self._native.stop_requested())

    def mark_resumable(self) -> None:
        self._native.mark_resumable()

    def report_checkpoint(self) -> None:
        """Reports that the driver has saved its work, which resets the count of restarts."""
        self._native.report_checkpoint()
