"""This module checks the metrics that a driver reports, and prepares them for JSON."""

import math
from collections.abc import Mapping
from typing import Any, SupportsFloat

Metrics = Mapping[str, SupportsFloat]


def plain_metrics(metrics: Metrics | None) -> dict[str, Any]:
    """Takes the scalars of NumPy and PyTorch too. A number that is not finite becomes None."""
    if metrics is not None and not isinstance(metrics, Mapping):
        raise TypeError(f"metrics must be a dict of numbers, not {type(metrics).__name__}")
    plain: dict[str, Any] = {}
    for name, value in (metrics or {}).items():
        try:
            number = value.item() if hasattr(value, "item") else value
            is_finite = math.isfinite(number)
        except (TypeError, ValueError, RuntimeError):
            raise TypeError(f"the metric {name!r} must be one number, not {value!r:.80}") from None
        plain[name] = (
            (int(number) if isinstance(number, int) else float(number)) if is_finite else None
        )
    return plain
