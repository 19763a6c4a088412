"""Writes the data of the example jobs that use data/ or calculator/. Run it with any Python 3."""

import itertools
import json
import random
from pathlib import Path
from typing import Any

DATA = Path(__file__).parent / "data"


def write(name: str, rows: list[dict[str, Any]], folder: Path = DATA) -> None:
    (folder / name).write_text("".join(json.dumps(row) + "\n" for row in rows))


def addition(a: int, b: int) -> dict[str, str]:
    return {"prompt": f"What is {a} plus {b}?", "answer": str(a + b)}


def preference(a: int, b: int) -> dict[str, str]:
    wrong = a + b + (1 if (a + b) % 2 else -1)
    return {
        "prompt": addition(a, b)["prompt"],
        "chosen": f"It is {a + b}.",
        "rejected": f"It is {wrong}.",
    }


def product(a: int, b: int) -> dict[str, str]:
    return {"prompt": f"What is {a} times {b}?", "answer": str(a * b)}


def demonstration(a: int, b: int, uses_tool: bool) -> dict[str, Any]:
    call = {"name": "calculate", "arguments": {"expression": f"{a} * {b}"}}
    use: list[dict[str, Any]] = [
        {
            "role": "assistant",
            "content": "",
            "tool_calls": [{"type": "function", "function": call}],
        },
        {"role": "tool", "content": str(a * b)},
    ]
    tool = {"name": "calculate", "description": "Computes an expression exactly."}
    return {
        "tools": [{"type": "function", "function": tool}],
        "messages": [
            {"role": "user", "content": product(a, b)["prompt"]},
            *(use if uses_tool else []),
            {"role": "assistant", "content": f"It is {a * b}."},
        ],
    }


def write_calculator_data() -> None:
    folder = DATA.with_name("calculator")
    pairs = random.Random(0).sample(list(itertools.product(range(101, 1000), range(12, 100))), 300)
    shown = [demonstration(a, b, uses_tool=i % 4 == 0) for i, (a, b) in enumerate(pairs[:160])]
    write("demonstrations.jsonl", shown, folder)
    write("problems.jsonl", [product(a, b) for a, b in pairs[160:240]], folder)
    write("held_out.jsonl", [product(a, b) for a, b in pairs[240:]], folder)


def main() -> None:
    pairs = list(itertools.product(range(1, 10), repeat=2))
    write("addition.jsonl", [addition(a, b) for a, b in pairs])
    held_out = itertools.product(range(10, 14), range(2, 10))
    write("held_out_addition.jsonl", [addition(a, b) for a, b in held_out])
    write("preferences.jsonl", [preference(a, b) for a, b in pairs])
    digits = [{"prompt": f"after {n}:", "answer": str((n + 1) % 10)} for n in range(10)]
    write("next_digit.jsonl", digits)
    write_calculator_data()


if __name__ == "__main__":
    main()
