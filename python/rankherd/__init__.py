"""Write a job's driver and its actors in Python. docs/python.md is the guide.

The names are imported on first use, because rankherd's helper processes import this package too,
and need none of them. __init__.pyi lists the same names for type checkers.
"""

import importlib
from typing import Any

_NAMES = {
    "actor": "Actor report_progress waiting",
    "errors": "ActorError Cancelled Error InvalidJob Timeout",
    "futures": "Future get wait",
    "gang": "Gang GangOptions Ranks",
    "group": "Group",
    "job": "Job",
    "models": "Critic Frozen Policy Rewards Rollout",
    "samples": "BackwardResult Completion Episode Loss Prompt PromptImage Sampling "
    "Score Sequence UpdateResult ValueLossResult",
    "training": "Dataset Training",
}
_MODULES = {name: module for module, names in _NAMES.items() for name in names.split()}
__all__ = sorted(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'rankherd' has no attribute '{name}'")
    value = globals()[name] = getattr(importlib.import_module(f"rankherd.{_MODULES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return __all__
