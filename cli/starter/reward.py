"""A reward with verl's signature. TRL's, f(prompts, completions, **columns), works as well."""

import re


def compute_score(
    data_source: str, solution_str: str, ground_truth: str, extra_info: object = None
) -> float:
    """1 if the last number in the response is the row's answer."""
    numbers = re.findall(r"-?\d+(?:\.\d+)?", solution_str)
    return float(bool(numbers) and float(numbers[-1]) == float(ground_truth))
