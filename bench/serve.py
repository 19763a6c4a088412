"""Tokens a second that `rankherd serve` and llama.cpp's server give to many clients, in turn."""

import argparse
import json
from pathlib import Path

from peer import fetch_model, ratios, run_peer, spread
from product import BINARY, REAL_MODEL, read_lines
from transformers import AutoTokenizer
from workload import positive


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gsm8k", type=Path, help="openai/grade-school-math's train.jsonl")
    parser.add_argument("--clients", type=positive, default=32)
    parser.add_argument("--requests", type=positive, default=2, help="of each client in a round")
    parser.add_argument("--new-tokens", type=positive, default=64)
    parser.add_argument("--rounds", type=positive, default=3)
    options = parser.parse_args()

    model, count = fetch_model(REAL_MODEL), options.clients * options.requests
    tokenizer = AutoTokenizer.from_pretrained(model)
    prompts = [
        tokenizer.apply_chat_template(
            [{"role": "user", "content": row["question"]}], add_generation_prompt=True
        )["input_ids"]
        for row in read_lines(options.gsm8k)[: count * (options.rounds + 1)]
    ]
    task = {
        "rankherd": str(BINARY),
        "model": str(model),
        "clients": options.clients,
        "new_tokens": options.new_tokens,
        "rounds": [prompts[first : first + count] for first in range(0, len(prompts), count)],
    }
    peer = run_peer("servers.py", json.dumps(task, separators=(",", ":")), python="RANKHERD_LLAMA")
    own, theirs = ([turn[side]["rate"] for turn in peer["rounds"]] for side in (0, 1))
    starts = [
        a[:40] == b[:40]
        for x, y in peer["rounds"]
        for a, b in zip(x["texts"], y["texts"], strict=True)
    ]
    print(f"rankherd: {spread(own, '.0f')} tokens/s")
    print(f"{peer['versions']}: {spread(theirs, '.0f')} tokens/s")
    print(f"rankherd is {ratios(own, theirs)} times as fast")
    print(f"{sum(starts)} of {len(starts)} completions begin with the same 40 characters")


if __name__ == "__main__":
    main()
