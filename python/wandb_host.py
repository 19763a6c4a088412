"""This process sends a job's metrics to Weights & Biases, using the user's own wandb package."""

import importlib.util
import inspect
import json
import sys
import time
from typing import Any

from rankherd._hosts.channel import Channel, InputError

_COLUMNS = ("row", "source", "prompt", "response", "answer", "reward", "rewards", "notes")
# Each table is a file to upload, so the samples of steps that follow each other quickly share one.
_TABLE_SECONDS = 60
_MAX_TABLE_ROWS = 256


def _cell(value: Any) -> Any:
    """A column must have one type, which maps with different keys do not."""
    return json.dumps(value, ensure_ascii=False) if isinstance(value, dict) else value


class Host:
    def __init__(self) -> None:
        self._rows: dict[str, list[list[Any]]] = {}
        self._sent_at = float("-inf")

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

    def log_table(self, name: str, step: int, samples: list[dict[str, Any]]) -> None:
        rows = self._rows.setdefault(name, [])
        rows += [[step, *(_cell(sample.get(key)) for key in _COLUMNS)] for sample in samples]
        del rows[:-_MAX_TABLE_ROWS]
        if time.monotonic() - self._sent_at >= _TABLE_SECONDS:
            self._send_tables()

    def _send_tables(self) -> None:
        import wandb

        for name, rows in self._rows.items():
            self._run.log({name: wandb.Table(["step", *_COLUMNS], rows), "step": rows[-1][0]})
        self._rows, self._sent_at = {}, time.monotonic()

    def finish(self) -> None:
        self._send_tables()
        self._run.finish()


if __name__ == "__main__":
    host = Host()
    Channel().serve(
        {
            "check": host.check,
            "start": host.start,
            "log": host.log,
            "log_table": host.log_table,
            "finish": host.finish,
        }
    )
