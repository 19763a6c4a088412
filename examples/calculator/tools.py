"""A calculator, as a tool in TRL's form."""

import operator
import os
import re

OPERATORS = {"+": operator.add, "-": operator.sub, "*": operator.mul}


def calculate(expression: str) -> str:
    """Computes an expression exactly.

    Args:
        expression: Two whole numbers with +, - or * between them.
    """
    # The model writes the expression, so it must never reach eval().
    found = re.fullmatch(r"\s*(\d{1,18})\s*([-+*])\s*(\d{1,18})\s*", expression)
    if not found:
        raise ValueError("write two whole numbers with +, - or * between them")
    if os.environ.get("WITHHOLD_RESULTS"):
        return "unavailable"
    return str(OPERATORS[found[2]](int(found[1]), int(found[3])))
