"""This module imports what the job's `episode` keys name, and describes its tools to the model."""

import inspect
import json
import os
import sys
import warnings
from collections.abc import Callable, Mapping
from typing import Any

from rankherd._hosts.channel import InputError
from rankherd._hosts.function_import import import_function, import_value
from rankherd._hosts.reward import RewardFunction

Function = Callable[..., Any]


def name_of(function: Any) -> str:
    return str(getattr(function, "__name__", type(function).__name__))


def _schemas_here(tools: Mapping[str, list[Function]]) -> dict[str, Any]:
    # Otherwise transformers would take seconds to import PyTorch.
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
    os.environ["TRANSFORMERS_VERBOSITY"] = "error"
    try:
        from transformers.utils import get_json_schema
    except ImportError as error:
        return {"refused": f"tools need transformers in {sys.executable}: {error}"}
    schemas: dict[str, list[Any]] = {kind: [] for kind in tools}
    for kind, functions in tools.items():
        for function in functions:
            try:
                schemas[kind].append(get_json_schema(function))
            except Exception as error:
                advice = "a tool needs type hints, and a docstring with `Args:` in Google's style"
                return {"refused": f"the tool {name_of(function)}: {error}; {advice}"}
    return {"schemas": schemas}


def _schemas_of(tools: Mapping[str, list[Function]]) -> dict[str, list[Any]]:
    """Returns each list's JSON schemas. A child finds them, so that this process stays small."""
    reader, writer = os.pipe()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        child = os.fork()
    if child == 0:
        try:
            with open(writer, "w") as pipe:
                json.dump(_schemas_here(tools), pipe)
        finally:
            os._exit(0)
    os.close(writer)
    with open(reader) as pipe:
        found = json.load(pipe)
    os.waitpid(child, 0)
    if "refused" in found:
        raise InputError(found["refused"])
    return dict(found["schemas"])


class EpisodeCode:
    """The arguments are the job's keys of the same names, with "" for one that is not set."""

    def __init__(
        self, tools: list[str], environment: str, program: str, rewards: list[dict[str, Any]]
    ) -> None:
        self._tools = list(map(import_function, tools))
        self.program = import_function(program) if program else None
        self.factories: Mapping[str, Function] = {}
        """What makes each kind of environment. If there is only one kind, its name is ""."""
        self.rewards: dict[int, RewardFunction] = {}
        """The rewards that read the environments, by their index in `rewards`."""
        if self.program:
            self._check_program(program, self.program)
        if not environment:
            return
        named = import_value(environment)
        self.factories = named if isinstance(named, dict) else {"": import_function(environment)}
        for index, reward in enumerate(rewards):
            function = RewardFunction(reward["target"], json.loads(reward["kwargs"]))
            if function.reads_environments:
                self.rewards[index] = function

    @staticmethod
    def _check_program(target: str, program: Function) -> None:
        try:
            inspect.signature(program).bind("row", "base_url", "api_key")
        except TypeError as error:
            raise InputError(f"{target} must take (row, base_url, api_key): {error}") from error

    def tools_of(self, environment: Any) -> dict[str, Function]:
        """Returns the tools by name, in TRL's order. `environment` may be a class, or None."""
        owner = environment if inspect.isclass(environment) else type(environment)
        methods = [
            getattr(environment, name)
            for name, _ in inspect.getmembers(owner, inspect.isfunction)
            if name not in ("reset", "get_reward") and not name.startswith("_")
        ]
        names = [name_of(tool) for tool in self._tools + methods]
        if twice := {name for name in names if names.count(name) > 1}:
            raise InputError(f"two tools are called {min(twice)}")
        return dict(zip(names, self._tools + methods, strict=True))

    def describe(self) -> dict[str, Any]:
        """Returns what the class Description in _conversations/user_hosts.py holds."""
        # A class shows its methods itself. Any other factory has to make an environment for that.
        shown = {
            kind: factory if inspect.isclass(factory) else factory()
            for kind, factory in self.factories.items()
        }
        for environment in shown.values():
            if not callable(getattr(environment, "reset", None)):
                raise InputError(f"the environment {name_of(environment)} has no method `reset`")
        tools = {kind: self.tools_of(own) for kind, own in (shown or {"": None}).items()}
        listed = {kind: list(own.values()) for kind, own in tools.items()}
        return {
            "schemas": _schemas_of(listed) if any(listed.values()) else listed,
            "async_tools": {
                kind: [name for name, tool in own.items() if inspect.iscoroutinefunction(tool)]
                for kind, own in tools.items()
            },
            "rewarders": {
                kind: name_of(own) for kind, own in shown.items() if hasattr(own, "get_reward")
            },
            "graders": {index: reward.key for index, reward in self.rewards.items()},
        }
