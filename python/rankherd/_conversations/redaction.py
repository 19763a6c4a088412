"""This module hides the job's secrets in what the user's code gives to the model.

Whatever the model reads is stored with its samples, so a secret must not get that far.
"""

import json
import re
from typing import Any


class Redactor:
    """`patterns` comes from Redactor::Patterns() in common/redactor.h."""

    def __init__(self, patterns: dict[str, str]) -> None:
        # A secret is escaped if it stands in a tool's error, in a printed dict or in JSON.
        self._names = {
            form: name
            for text, name in patterns.items()
            for form in (text, repr(text)[1:-1], json.dumps(text)[1:-1])
        }

    def redact(self, value: Any, public: str = "") -> Any:
        """Returns a copy of plain data, in whose strings "[secret NAME]" replaces each secret.

        A text that occurs in `public` is left alone, because a password may be an ordinary word.
        """
        if type(value) is list:
            return [self.redact(item, public) for item in value]
        if type(value) is dict:
            return {self.redact(k, public): self.redact(v, public) for k, v in value.items()}
        if not isinstance(value, str):
            return value
        spans = sorted(
            (found.start(), found.end(), name)
            for text, name in self._names.items()
            if text in value and text not in public
            for found in re.finditer(re.escape(text), value)
        )
        pieces, done = [], 0
        for start, end, name in spans:
            if start >= done:
                pieces += [value[done:start], f"[secret {name}]"]
            done = max(done, end)
        return "".join([*pieces, value[done:]])
