"""A reward in verl's form."""

import re

# Braces may be nested once, as in \boxed{\frac{1}{2}}.
BOXED = re.compile(r"\\boxed\{((?:[^{}]|\{[^{}]*\})*)\}")


def compute_score(solution_str: str, ground_truth: object) -> float:
    """1 if the last box has the answer, apart from spaces, and 0.1 for any other box."""
    boxes = BOXED.findall(solution_str)
    if not boxes:
        return 0.0
    return 1.0 if boxes[-1].replace(" ", "") == str(ground_truth).replace(" ", "") else 0.1
