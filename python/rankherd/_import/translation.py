"""This module keeps account of which settings have been read, so that none is lost in silence."""

import json
import math
import re
from functools import cache
from pathlib import Path
from typing import Any

import yaml

from rankherd._hosts.channel import InputError

Settings = dict[str, Any]
"""These map dotted keys to values."""

SECRET_NAME = re.compile(r"(?i)(token|key|secret|password|passwd)(_id)?$")


@cache
def table() -> dict[str, dict[str, dict[str, str]]]:
    """Returns the sections of settings.yaml."""
    sections: dict[str, Any] = yaml.safe_load(
        Path(__file__).with_name("settings.yaml").read_bytes()
    )
    return sections


def is_within(key: str, section: str) -> bool:
    return key == section or key.startswith(section + ".")


def as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def local_path(text: Any, may_be_name: bool = False) -> str:
    """Makes a path absolute, since those of a job file are relative to that file."""
    path = Path(text := str(text)).expanduser()
    is_name = may_be_name and not path.exists() and not text.startswith("~")
    return str(text if is_name else path.absolute())


class Translation:
    """`defaults` has the framework's own. A setting that has its default need not be read."""

    def __init__(self, framework: str, given: Settings, defaults: Settings) -> None:
        self._framework = framework
        self._given = given
        self._defaults = defaults
        self._rows = {ours: row for rows in table().values() for ours, row in rows.items()}
        self._listed = [
            key for row in self._rows.values() for key in row.get(framework, "").split()
        ]
        self._read: set[str] = set()
        self.job: dict[str, Any] = {}
        self.lost: list[str] = []
        self.notes: list[str] = []

    def get(self, *keys: str) -> Any:
        """Returns the first of these settings that is given, or else the first one's default."""
        assert all(any(is_within(key, listed) for listed in self._listed) for key in keys), keys
        self._read.update(keys)
        values = [self._given[key] for key in keys if self._given.get(key) is not None]
        value = values[0] if values else self._defaults.get(keys[0])
        return value if value is not None else self.section(keys[0]) or None

    def exactly(self, key: str) -> Any:
        """Reads a setting that may have no counterpart. A null does not give way to the default."""
        self._read.add(key)
        return self._given.get(key, self._defaults.get(key))

    def number(self, *keys: str) -> Any:
        value = self.get(*keys)
        if value is not None and (type(value) not in (int, float) or not math.isfinite(value)):
            raise InputError(f"{keys[0]} must be a number")
        return value

    def section(self, prefix: str) -> dict[str, Any]:
        keys = [key for key in self._given if key.startswith(prefix + ".")]
        self._read.update(keys)
        return {key.removeprefix(prefix + "."): self._given[key] for key in keys}

    def choose(self, key: str, choices: dict[Any, Any], otherwise: Any = None) -> Any:
        """Returns rankherd's word for a setting's value. An unknown value counts as lost."""
        value = self.get(key)
        if isinstance(value, list | dict) or value not in choices:
            self.lose(key, f"rankherd has only {', '.join(map(str, choices))}")
            return otherwise
        return choices[value]

    def set(self, ours: str, value: Any) -> None:
        if value is not None:
            *sections, last = ours.split(".")
            place = self.job
            for section in sections:
                place = place.setdefault(section, {})
            place[last] = value

    def copy_alike(self) -> None:
        """Carries over the settings that mean just the same in rankherd."""
        for ours, row in self._rows.items():
            if self._framework in row.get("same", "").split():
                self.set(ours, self.get(*row[self._framework].split()))

    def lose(self, key: str, reason: str) -> None:
        self._read.add(key)
        self.lost.append(f"{self._spell(key)}: {reason}")

    def _spell(self, key: str) -> str:
        value = self._given.get(key, self._defaults.get(key))
        text = value if isinstance(value, str) else json.dumps(value, default=str)
        # Only a number or a plain word is repeated, because other text may hold a secret.
        is_plain = re.fullmatch(r"[\w.+-]{1,24}", text) and not SECRET_NAME.search(key)
        return f"{key}={text if is_plain and not key.startswith('env.') else '…'}"

    def finish(self, needless: str) -> list[str]:
        """Counts each unread setting as lost, unless it matches `needless`. Returns those."""
        harmless = []
        for key, value in self._given.items():
            if key in self._read or value == self._defaults.get(key):
                continue
            if re.search(needless, key):
                harmless.append(key)
            else:
                rows = self._rows.items()
                ours = [own for own, row in rows if key in row.get(self._framework, "").split()]
                self.lose(
                    key,
                    f"it is not translated in this job; see {ours[0]}"
                    if ours
                    else "rankherd has no such setting",
                )
        return harmless
