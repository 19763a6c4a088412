"""This module reads settings from a command line, a script or a YAML file. It runs nothing."""

import ast
import operator
import os
import re
import shlex
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from rankherd._hosts.channel import InputError
from rankherd._import.translation import SECRET_NAME, Settings

_MAX_BYTES = 1 << 20
_MAX_QUOTE_BYTES = 16 << 10
_MAX_SETTINGS = 10_000
_VARIABLE = re.compile(r"\$(?:\{(\w+)(?::?[-=]([^{}$]*))?\}|(\w+))")
_ARITHMETIC = re.compile(r"\$\(\(((?:[^()]|\([^()]*\))*)\)\)")
_OPERATORS: dict[type, Callable[[int, int], int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.floordiv,
}


def _typed(value: Any) -> Any:
    """YAML 1.1 takes 1e-6 and None for text, and neither framework does."""
    if isinstance(value, str) and re.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+", value):
        return float(value)
    return None if value == "None" else value


def _value_of(text: str) -> Any:
    with suppress(yaml.YAMLError, ValueError, RecursionError):
        value = yaml.safe_load(text)
        # Such words as `no`, and such text as a date, stay text.
        if isinstance(value, bool) and text.lower() not in ("true", "false"):
            return text
        if isinstance(value, str | int | float | list | dict | None):
            return _typed(value)
    return text


def _flatten(tree: Any, key: str, settings: Settings) -> None:
    if len(settings) > _MAX_SETTINGS or key.count(".") > 32:
        raise InputError(f"a config may have {_MAX_SETTINGS} settings, nested 32 deep")
    if isinstance(tree, dict) and tree:
        for name, value in tree.items():
            _flatten(value, f"{key}.{name}" if key else str(name), settings)
    elif key:
        settings[key] = _typed(tree)


def _read(path: str) -> str:
    try:
        with Path(path).open("rb") as file:
            data = file.read(_MAX_BYTES + 1)
        if len(data) > _MAX_BYTES:
            raise InputError(f"{path} has over 1 MiB")
        return data.decode("utf-8-sig").replace("\r\n", "\n")
    except (OSError, UnicodeError) as error:
        raise InputError(f"cannot read {path}: {error}") from error


def _read_yaml(path: str, settings: Settings) -> None:
    try:
        tree = yaml.safe_load(_read(path))
    except (yaml.YAMLError, RecursionError) as error:
        raise InputError(f"{path} is not YAML: {error}") from error
    if not isinstance(tree, dict):
        raise InputError(f"{path} has no settings")
    _flatten(tree, "", settings)


def _compute(node: ast.expr, variables: dict[str, str]) -> int:
    if isinstance(node, ast.BinOp):
        return _OPERATORS[type(node.op)](*(_compute(n, variables) for n in (node.left, node.right)))
    return int(variables[node.id] if isinstance(node, ast.Name) else ast.unparse(node))


def _expand(line: str, variables: dict[str, str]) -> str:
    """Expands variables and integer arithmetic. What it cannot expand keeps its `$`."""

    def value(found: re.Match[str]) -> str:
        name = found[1] or found[3]
        # A job file names a secret's variable, and does not hold its value.
        if SECRET_NAME.search(name):
            return f"${{env:{name}}}"
        known = variables.get(name) or found[2]
        return variables.get(name, f"${{{name}}}") if known is None else known

    def result(found: re.Match[str]) -> str:
        with suppress(SyntaxError, ValueError, LookupError, ZeroDivisionError, RecursionError):
            return str(_compute(ast.parse(found[1].strip(), mode="eval").body, variables))
        return found[0]

    # A default may itself name a variable.
    for _ in range(3):
        line = _ARITHMETIC.sub(result, _VARIABLE.sub(value, line))[:_MAX_BYTES]
    return line


def _words_of_script(path: str) -> Iterator[str]:
    """The end of each line is the word ";"."""
    variables, line = dict(os.environ), ""
    text = re.sub(r"(?m)^[ \t]*#.*\n", "", _read(path)).replace("\\\n", " ")
    for piece in text.splitlines(keepends=True):
        line += piece
        lexer = shlex.shlex(_expand(line, variables), posix=True, punctuation_chars=True)
        lexer.whitespace_split = True
        try:
            words = [*lexer, ";"]
        except ValueError as error:
            if len(line) > _MAX_QUOTE_BYTES:
                raise InputError(f"{path} has a quotation that is not closed") from error
            continue
        if found := re.fullmatch(r"(\w+)=(.*)", words[words[0] == "export"], re.S):
            variables[found[1]] = found[2]
        line = ""
        yield from words
    if line:
        raise InputError(f"{path} has a quotation that is not closed")


def _words(arguments: list[str]) -> Iterator[str]:
    for argument in arguments:
        if argument.endswith(".sh") and "=" not in argument:
            yield from _words_of_script(argument)
        else:
            yield argument


def _is_yaml(word: str) -> bool:
    return word.endswith((".yaml", ".yml")) and "=" not in word


def hydra_settings(arguments: list[str]) -> Settings:
    """Reads `key=value` words. A later one replaces an earlier one."""
    settings: Settings = {}
    words = list(_words(arguments))
    for before, word in zip(["", *words], words, strict=False):
        if before in ("--config-name", "--config-path", "-cn", "-cp"):
            settings[before] = word
        elif found := re.fullmatch(
            r"\+{0,2}(\w+(?:\.\w+)+|--config-\w+|model_engine)=(.*)", word, re.S
        ):
            _flatten(_value_of(found[2]), found[1], settings)
        elif _is_yaml(word) and word in arguments:
            _read_yaml(word, settings)
        elif found := re.fullmatch(r"(~[\w.]+|\+{0,2}[\w./]+@[\w.]+)(?:=(.*))?", word, re.S):
            settings[found[1]] = found[2] or ""
    return settings


def flag_settings(arguments: list[str]) -> Settings:
    """Reads YAML files, and `--key value...` flags, which override the files."""
    settings: Settings = {}
    flags: dict[str, list[str]] = {}
    values: list[str] | None = None
    for word in _words(arguments):
        if _is_yaml(word):
            _read_yaml(word, settings)
            values = None
        elif found := re.fullmatch(r"--([\w-]+)(?:=(.*))?", word, re.S):
            values = flags[found[1].replace("-", "_")] = [] if found[2] is None else [found[2]]
        elif word.endswith(".py") or re.fullmatch(r"\$\{?@.*|[;|&<>()]+", word):
            values = None
        elif values is not None:
            values.append(word)
    for name, words in flags.items():
        if name not in ("config", "config_file"):
            parsed = list(map(_value_of, words)) or [True]
            _flatten(parsed if len(parsed) > 1 else parsed[0], name, settings)
    return settings
