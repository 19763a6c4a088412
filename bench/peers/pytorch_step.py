"""Times a GRPO step in plain PyTorch and transformers: pytorch_step.py JOB. JOB is JSON.

It does rankherd's work with rankherd's defaults: fp32 master weights under autocast, a KL term
against a reference, a clipped norm, and AdamW. The rewards are random.
"""

import json
import resource
import sys
import time
from pathlib import Path
from typing import Any

import torch
import transformers
from results import hand_back

MICRO_BATCH = 32


class Trainer:
    def __init__(self, job: dict[str, Any]) -> None:
        self.job = job
        self.device = job["device"]
        dtype = torch.bfloat16 if job["precision"] == "bf16" else torch.float32
        self.autocast = torch.autocast(self.device, torch.bfloat16, dtype == torch.bfloat16)
        load = transformers.AutoModelForCausalLM.from_pretrained
        self.policy = load(job["model"], dtype=dtype).to(self.device).float()
        self.reference = load(job["model"], dtype=dtype).to(self.device)
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(
            job["model"], padding_side="left"
        )
        self.optimizer = torch.optim.AdamW(
            self.policy.parameters(), job["optimizer"]["lr"], fused=True
        )

    def generate(self, prompts: list[Any]) -> tuple[torch.Tensor, torch.Tensor, int]:
        """Returns the padded sequences, their mask, and the width of the responses."""
        rollout, samples = self.job["rollout"], self.job["grpo"]["samples_per_prompt"]
        inputs = self.tokenizer.apply_chat_template(
            prompts, add_generation_prompt=True, padding=True, return_tensors="pt"
        ).to(self.device)
        with self.autocast:
            tokens = self.policy.generate(
                **inputs,
                do_sample=True,
                top_k=0,
                num_return_sequences=samples,
                max_new_tokens=rollout["max_new_tokens"],
                min_new_tokens=rollout["max_new_tokens"] if rollout["ignore_eos"] else 0,
                pad_token_id=self.tokenizer.pad_token_id,
            )
        ends = tokens[:, inputs["input_ids"].shape[1] :] == self.tokenizer.eos_token_id
        live = ends.cumsum(1) - ends.long() == 0
        mask = torch.cat([inputs["attention_mask"].repeat_interleave(samples, 0), live], 1)
        return tokens, mask, live.shape[1]

    def logprobs(self, model: Any, tokens: torch.Tensor, mask: torch.Tensor, width: int) -> Any:
        with self.autocast:
            logits = model(tokens, mask, logits_to_keep=width + 1, use_cache=False).logits[:, :-1]
        return logits.float().log_softmax(2).gather(2, tokens[:, -width:, None]).squeeze(2)

    def step(self, prompts: list[Any]) -> float:
        """Returns the responses' mean length."""
        tokens, mask, width = self.generate(prompts)
        live = mask[:, -width:]
        rewards = torch.rand(len(prompts), len(tokens) // len(prompts), device=self.device)
        advantages = (rewards - rewards.mean(1, True)) / (rewards.std(1, keepdim=True) + 1e-6)
        for first in range(0, len(tokens), MICRO_BATCH):
            rows = slice(first, first + MICRO_BATCH)
            with torch.no_grad():
                reference = self.logprobs(self.reference, tokens[rows], mask[rows], width)
            current = self.logprobs(self.policy, tokens[rows], mask[rows], width)
            kl = (reference - current).exp() - (reference - current) - 1
            loss = 0.001 * kl - (current - current.detach()).exp() * advantages.view(-1, 1)[rows]
            ((loss * live[rows]).sum() / live.sum()).backward()
        torch.nn.utils.clip_grad_norm_(self.policy.parameters(), 1.0)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return float(live.sum(1).float().mean())  # This waits for a GPU.


if __name__ == "__main__":
    job = json.loads(sys.argv[1])
    lines = Path(job["data"]["train"]).read_text().splitlines()
    count = job["data"]["prompts_per_step"]
    trainer = Trainer(job)
    seconds, lengths = [], []
    for first in range(0, job["steps"] * count, count):
        start = time.perf_counter()
        lengths.append(trainer.step([json.loads(row)["prompt"] for row in lines[first:][:count]]))
        seconds.append(time.perf_counter() - start)
    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    hand_back(
        versions=f"plain PyTorch {torch.__version__} and transformers {transformers.__version__}",
        seconds=seconds,
        lengths=lengths,
        peak_bytes=resident if job["device"] == "cpu" else torch.cuda.max_memory_allocated(),
    )
