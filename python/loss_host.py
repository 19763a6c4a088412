"""This process runs the function of grpo.objective or grpo.advantage for the driver.

training/roles/own_functions.h is the driver's side.
"""

import base64
import importlib.util
import inspect
import sys
from pathlib import Path
from typing import Any

from rankherd._hosts.channel import Channel, InputError, summary_of
from rankherd._hosts.function_import import import_function

_COLUMNS = ("logprobs", "old_logprobs", "ref_logprobs", "rollout_logprobs", "advantages")
# The built-in objectives bound a log-ratio in the same way.
_MAX_LOG_RATIO = 20


class FunctionError(Exception):
    pass


class Host:
    def load(self, key: str, target: str, has_reference: bool) -> None:
        is_objective = key == "grpo.objective"
        for package in ("numpy", "torch") if is_objective else ("numpy",):
            if not importlib.util.find_spec(package):
                raise InputError(
                    f"{key} needs the package {package}, which {sys.executable} lacks; set "
                    "`interpreter` to a Python that has it"
                )
            importlib.import_module(package)
        self._function = import_function(target)
        self._name = target.rpartition("/")[2]
        if code := getattr(inspect.unwrap(self._function), "__code__", None):
            self._name = f"{code.co_name} ({Path(code.co_filename).name}:{code.co_firstlineno})"
        if is_objective:
            self._choose_columns(has_reference)

    def _choose_columns(self, has_reference: bool) -> None:
        parameters = inspect.signature(self._function).parameters.values()
        self._needed = [p.name for p in parameters if p.default is p.empty and p.name in _COLUMNS]
        takes_all = any(p.kind is p.VAR_KEYWORD for p in parameters)
        self._taken = _COLUMNS if takes_all else [p.name for p in parameters if p.name in _COLUMNS]
        for p in parameters:
            is_optional = p.default is not p.empty or p.kind in (p.VAR_KEYWORD, p.VAR_POSITIONAL)
            if not is_optional and p.name not in _COLUMNS:
                raise InputError(
                    f"grpo.objective: {self._name} takes '{p.name}', and can get only "
                    f"{', '.join(_COLUMNS)}"
                )
        if "logprobs" not in self._taken:
            raise InputError(f"grpo.objective: {self._name} must take `logprobs`")
        if "ref_logprobs" in self._needed and not has_reference:
            raise InputError(
                f"grpo.objective: {self._name} takes ref_logprobs, so grpo.kl_coef must be above 0"
            )

    def linearize(self, responses: list[dict[str, str]], cap: float) -> dict[str, Any]:
        import torch

        # One response is too small for threads, which would take the cores of CPU workers.
        torch.set_num_threads(1)
        found: dict[str, Any] = {"slopes": [], "loss": 0.0, "kl": 0.0, "tokens": 0}
        for encoded in responses:
            if not encoded:
                found["slopes"].append("")
                continue
            columns = {
                name: torch.frombuffer(bytearray(base64.b64decode(text)), dtype=torch.float32)
                for name, text in encoded.items()
            }
            logprobs, weights = columns["logprobs"], columns["weights"]
            old = columns.setdefault("old_logprobs", logprobs.clone())
            columns.setdefault("advantages", torch.zeros_like(logprobs))
            found["kl"] += (old - logprobs).clamp(-_MAX_LOG_RATIO, _MAX_LOG_RATIO).sum().item()
            found["tokens"] += len(logprobs)
            factors = weights
            if cap and "rollout_logprobs" in columns:
                gap = (old - columns["rollout_logprobs"]).clamp(-_MAX_LOG_RATIO, _MAX_LOG_RATIO)
                factors = weights * gap.exp().clamp(max=cap)
            loss, gradient = self._differentiate(columns, factors)
            found["loss"] += loss
            found["slopes"].append(base64.b64encode((gradient / weights).numpy()).decode())
        return found

    def _differentiate(self, columns: dict[str, Any], factors: Any) -> tuple[float, Any]:
        import torch

        if missing := [name for name in self._needed if name not in columns]:
            raise FunctionError(f"{self._name} takes {missing[0]}, which the sequences lack")
        logprobs = columns["logprobs"].requires_grad_()
        losses = self._call(**{name: columns[name] for name in self._taken if name in columns})
        if not torch.is_tensor(losses) or losses.shape != logprobs.shape:
            got = f"shape {list(losses.shape)}" if torch.is_tensor(losses) else f"{losses!r:.60}"
            raise FunctionError(
                f"{self._name} must return a tensor with a loss for each of the {len(logprobs)} "
                f"tokens, and returned {got}"
            )
        loss = (losses * factors).sum()
        if loss.requires_grad:
            loss.backward(inputs=[logprobs])
        if logprobs.grad is None and losses.any():
            raise FunctionError(f"{self._name} returned a loss that does not depend on `logprobs`")
        gradient = torch.zeros_like(logprobs) if logprobs.grad is None else logprobs.grad
        for what, values in (("loss", losses), ("gradient", gradient)):
            if not values.isfinite().all():
                token = int(values.isfinite().logical_not().nonzero()[0])
                raise FunctionError(
                    f"{self._name} gave a {what} of {values[token].item()} for token {token}, "
                    f"whose log-prob is {logprobs[token].item():.4g}"
                )
        return loss.item(), gradient

    def advantages(self, groups: list[list[float | None]]) -> list[list[float]]:
        import numpy as np

        found = []
        for group in groups:
            rewards = np.array(group, dtype=np.float64)
            is_scored = np.isfinite(rewards)
            advantages = np.zeros_like(rewards)
            if is_scored.any():
                advantages[is_scored] = self._advantages_of(rewards[is_scored])
            found.append(advantages.tolist())
        return found

    def _advantages_of(self, rewards: Any) -> Any:
        import numpy as np

        result = self._call(rewards.copy())
        try:
            values = np.array(result.tolist() if hasattr(result, "tolist") else result, np.float32)
        except (TypeError, ValueError):
            values = np.array([])
        if values.shape != rewards.shape or not np.isfinite(values).all():
            raise FunctionError(
                f"{self._name} must return a finite number for each of the rewards "
                f"{rewards.tolist()!r:.200}, and returned {result!r:.200}"
            )
        return values

    def _call(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return self._function(*args, **kwargs)
        except MemoryError:
            raise
        except Exception as error:
            raise FunctionError(f"{self._name} raised {summary_of(error)}") from error


if __name__ == "__main__":
    host = Host()
    Channel().serve({"load": host.load, "linearize": host.linearize, "advantages": host.advantages})
