"""Writes the data of the example jobs that use data/. Run it with any Python 3."""

import itertools
import json
from pathlib import Path

DATA = Path(__file__).parent / "data"


def write(name: str, rows: list[dict[str, str]]) -> None:
    (DATA / name).write_text("".join(json.dumps(row) + "\n" for row in rows))


def addition(a: int, b: int) -> dict[str, str]:
    return {"prompt": f"What is {a} plus {b}?", "answer": str(a + b)}


def preference(a: int, b: int) -> dict[str, str]:
    wrong = a + b + (1 if (a + b) % 2 else -1)
    return {
        "prompt": addition(a, b)["prompt"],
        "chosen": f"It is {a + b}.",
        "rejected": f"It is {wrong}.",
    }


def main() -> None:
    pairs = list(itertools.product(range(1, 10), repeat=2))
    write("addition.jsonl", [addition(a, b) for a, b in pairs])
    held_out = itertools.product(range(10, 14), range(2, 10))
    write("held_out_addition.jsonl", [addition(a, b) for a, b in held_out])
    write("preferences.jsonl", [preference(a, b) for a, b in pairs])
    digits = [{"prompt": f"after {n}:", "answer": str((n + 1) % 10)} for n in range(10)]
    write("next_digit.jsonl", digits)


if __name__ == "__main__":
    main()
