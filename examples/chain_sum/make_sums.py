"""Writes train.jsonl and test.jsonl beside this file, with reasoning-gym's task chain_sum."""

import json
from pathlib import Path

import reasoning_gym

HELD_OUT = 500


def main() -> None:
    task = reasoning_gym.create_dataset(
        "chain_sum", size=6000, seed=0, min_terms=2, max_terms=3, min_digits=1, max_digits=2
    )
    # No question occurs twice, so none of the held-out ones is trained on.
    answers = {entry["question"]: entry["answer"] for entry in task}
    rows = [
        json.dumps({"prompt": question, "answer": answer, "data_source": "chain_sum"}) + "\n"
        for question, answer in answers.items()
    ]
    Path(__file__).with_name("test.jsonl").write_text("".join(rows[:HELD_OUT]))
    Path(__file__).with_name("train.jsonl").write_text("".join(rows[HELD_OUT:]))


if __name__ == "__main__":
    main()
