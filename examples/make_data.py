"""Writes the data of quickstart.yaml and offline.yaml. Run it with any Python 3."""

import itertools
import json
from pathlib import Path

DATA = Path(__file__).parent / "data"


def write(name: str, rows: list[tuple[str, str]]) -> None:
    lines = [json.dumps({"prompt": prompt, "answer": answer}) + "\n" for prompt, answer in rows]
    (DATA / name).write_text("".join(lines))


def main() -> None:
    pairs = itertools.product(range(1, 10), repeat=2)
    write("addition.jsonl", [(f"What is {a} plus {b}?", str(a + b)) for a, b in pairs])
    write("next_digit.jsonl", [(f"after {digit}:", str((digit + 1) % 10)) for digit in range(10)])


if __name__ == "__main__":
    main()
