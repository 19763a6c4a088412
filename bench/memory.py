"""Each rank's memory on SmolLM2-135M in several layouts, as measured and as `plan` expects it.

Prompts are cut to their limit and no response ends early, which is the case that `plan` is for.
"""

import argparse
import json
import shutil
from dataclasses import dataclass
from pathlib import Path

from product import FIXTURES, REAL_MODEL, Product, temporary_product

SHAPE = {
    "vocab_size": 49152,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "max_position_embeddings": 32768,
    "tie_word_embeddings": True,
}
LAYOUTS = [
    "{}",
    "{dp: 2, zero: 1}",
    "{dp: 2, zero: 2}",
    "{dp: 4, zero: 3}",
    "{tp: 3, sp: true}",
    "{cp: 2}",
    "{pp: 2}",
]
ACTIVATION_TOKENS = 16384
GIB = 1 << 30


@dataclass
class Memory:
    """In GiB, by phase and for "held"."""

    measured: dict[str, float]
    planned: dict[str, float]

    def compare(self, name: str) -> str:
        ratio = self.planned[name] / self.measured[name]
        return f"{name} {self.measured[name]:.3f} GiB, plan x{ratio:.2f}"


def save_random_model(folder: Path) -> None:
    from transformers import LlamaConfig, LlamaForCausalLM

    LlamaForCausalLM(LlamaConfig(**SHAPE)).save_pretrained(folder)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(FIXTURES / "llama" / name, folder)


def batch(prompts: int, length: int, samples: int, new_tokens: int) -> list[str]:
    return [
        f"data.prompts_per_step={prompts}",
        f"data.max_prompt_tokens={length}",
        f"grpo.samples_per_prompt={samples}",
        f"rollout.max_new_tokens={new_tokens}",
    ]


def measure(product: Product, settings: list[str]) -> Memory:
    plan = json.loads(product.call("plan", product.job, *settings, "--json").stdout)
    run = ["run", product.job, *settings, "--out", product.out, "--share-gpus"]
    product.call(*run, patience=3600)
    (step,) = product.metrics()
    shutil.rmtree(product.out)
    prefix = "perf/memory_gb/"
    measured = {key.removeprefix(prefix): step[key] for key in step if key.startswith(prefix)}
    policy = plan["roles"]["policy"]
    planned = {phase: size / GIB for phase, size in policy["peak_bytes"].items()}
    return Memory(
        {**measured, "peak": max(measured.values())},
        {**planned, "peak": max(planned.values()), "held": policy["held_bytes"] / GIB},
    )


def state(product: Product, common: list[str]) -> None:
    """With no reference, and a rollout that has no weights of its own."""
    alone = [*common, *batch(4, 8, 2, 2), "grpo.kl_coef=0"]
    one = measure(product, alone).measured["held"]
    sharded = ["policy.parallel={dp: 4, zero: 3}", "rollout.parallel.zero=3"]
    four = measure(product, [*alone, *sharded]).measured["held"]
    print(f"policy state: {one:.3f} GiB on one rank, {four:.3f} at dp 4, zero 3: {four / one:.1%}")


def layouts(product: Product, common: list[str]) -> None:
    for layout in LAYOUTS:
        memory = measure(product, [*common, *batch(4, 128, 4, 32), f"policy.parallel={layout}"])
        names = ("peak", "held", "generate", "reference", "train", "sync")
        print(f"{layout}: {'; '.join(map(memory.compare, names))}")


def activations(product: Product, common: list[str]) -> None:
    """One micro-batch, with checkpointing. As a single sequence it would take a CPU an hour."""
    prompts = 1 if "device=cuda" in common else 16
    settings = [
        *common,
        *batch(prompts, ACTIVATION_TOKENS // prompts - 2, 2, 2),
        f"policy.micro_batch_tokens={ACTIVATION_TOKENS}",
        "policy.activation_checkpointing=true",
        "grpo.kl_coef=0",
    ]
    sizes = []
    for cp in (1, 2):
        memory = measure(product, [*settings, f"policy.parallel.cp={cp}"])
        sizes.append(memory.measured["train"] - memory.measured["held"])
        print(f"cp {cp}: activations {sizes[-1]:.3f} GiB; {memory.compare('train')}")
    print(f"activations at {ACTIVATION_TOKENS} tokens fall by {1 - sizes[1] / sizes[0]:.1%}")


def main() -> None:
    parts = {part.__name__: part for part in (state, layouts, activations)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--offline", action="store_true", help="random weights of the same shape")
    arguments = parser.parse_args()
    with temporary_product() as product:
        del product.env["HF_HUB_OFFLINE"]
        if arguments.offline:
            save_random_model(product.folder / "model")
        rows = [{"prompt": f"{n} {n + 16} " * ACTIVATION_TOKENS} for n in range(16)]
        data = product.write_rows("rows.jsonl", rows)
        common = [
            f"model={product.folder / 'model' if arguments.offline else REAL_MODEL}",
            f"device={arguments.device}",
            f"data={{train: {data}, chat_template: none, overlong: truncate}}",
            *["precision=auto", "steps=1", "checkpoint.every=0", "rollout.ignore_eos=true"],
        ]
        for name in [arguments.only] if arguments.only else parts:
            parts[name](product, common)


if __name__ == "__main__":
    main()
