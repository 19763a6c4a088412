"""Times transformers' `generate`: transformers_generate.py TASK CACHE. TASK is JSON."""

import json
import sys
import time

import torch
import transformers
from results import hand_back

if __name__ == "__main__":
    task, cache = json.loads(sys.argv[1]), sys.argv[2]
    dtype = torch.bfloat16 if task["precision"] == "bf16" else torch.float32
    model = transformers.AutoModelForCausalLM.from_pretrained(task["model"], dtype=dtype)
    model.to(task["device"])
    model.generation_config = transformers.GenerationConfig(
        do_sample=True,
        top_k=0,
        eos_token_id=task["stop_tokens"] or None,
        pad_token_id=0,
        num_return_sequences=task["samples"],
        cache_implementation=cache,
    )
    width = max(map(len, task["prompts"]))
    padded = torch.tensor([[-1] * (width - len(row)) + row for row in task["prompts"]])
    padded = padded.to(task["device"])

    def generate(new_tokens: int) -> dict[str, object]:
        start = time.perf_counter()
        with torch.inference_mode():
            tokens = model.generate(
                padded.clamp_min(0), attention_mask=(padded >= 0).long(), max_new_tokens=new_tokens
            )
        responses = tokens[:, width:].tolist()
        seconds = time.perf_counter() - start
        lengths = [
            next((i + 1 for i, token in enumerate(row) if token in task["stop_tokens"]), len(row))
            for row in responses
        ]
        return {"seconds": seconds, "lengths": lengths}

    # On a GPU, a static cache is compiled for its size.
    generate(task["new_tokens"] if task["device"] == "cuda" else 2)
    hand_back(
        versions=f"transformers {transformers.__version__} with a {cache} cache",
        rounds=[generate(task["new_tokens"]) for _ in range(task["rounds"])],
    )
