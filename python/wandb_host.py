"""This process sends a job's metrics to Weights & Biases, using the user's own wandb package."""

import importlib.util
import inspect
import sys
from typing import Any

from rankherd._hosts.channel import Channel, InputError


class Host:
    def check(self, settings: dict[str, Any]) -> None:
        if importlib.util.find_spec("wandb") is None:
            raise InputError(
                f"{sys.executable} has no package wandb; set `interpreter` to a Python that has it"
            )
        import wandb

        try:
            inspect.signature(wandb.init).bind(**settings)
        except TypeError as error:
            raise InputError(f"wandb.init {error}") from error

    def start(self, settings: dict[str, Any], defaults: dict[str, Any]) -> str:
        import wandb

        self._run = wandb.init(**{"resume": "allow", **defaults, **settings})
        # Charts use the job's "step" as their x-axis. W&B's own step counter cannot go back, but a
        # job's step does when it returns to a checkpoint.
        self._run.define_metric("*", step_metric="step")
        return str(self._run.id)

    def log(self, metrics: dict[str, Any]) -> None:
        self._run.log({name: value for name, value in metrics.items() if value is not None})

    def finish(self) -> None:
        self._run.finish()


if __name__ == "__main__":
    host = Host()
    Channel().serve(
        {"check": host.check, "start": host.start, "log": host.log, "finish": host.finish}
    )
