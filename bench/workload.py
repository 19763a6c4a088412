"""The model, prompts and batches that the speed benchmarks share, and the arithmetic in them."""

import argparse
import json
import random
import subprocess
import sys
from pathlib import Path
from typing import Any, NamedTuple

import torch
from peer import fetch_model
from product import REAL_MODEL, ROOT, read_lines
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast, set_seed

SAMPLES = 8
SHAPES: dict[str, dict[str, Any]] = {
    "qwen2.5-0.5b": {
        "hidden_size": 896, "intermediate_size": 4864, "num_hidden_layers": 24,
        "num_attention_heads": 14, "num_key_value_heads": 2, "vocab_size": 151936,
        "tie_word_embeddings": True,
    },
    "qwen2.5-7b": {
        "hidden_size": 3584, "intermediate_size": 18944, "num_hidden_layers": 28,
        "num_attention_heads": 28, "num_key_value_heads": 4, "vocab_size": 152064,
        "tie_word_embeddings": False,
    },
    # These two have about 100M parameters, in the proportions of their families' small models.
    "qwen3.5-100m": {
        "model_type": "qwen3_5_text", "hidden_size": 640, "intermediate_size": 2240,
        "num_hidden_layers": 12, "num_attention_heads": 4, "num_key_value_heads": 1,
        "head_dim": 256, "linear_num_key_heads": 8, "linear_num_value_heads": 8,
        "vocab_size": 32768, "tie_word_embeddings": True,
    },
    "gemma3-100m": {
        "model_type": "gemma3_text", "hidden_size": 640, "intermediate_size": 2048,
        "num_hidden_layers": 12, "num_attention_heads": 4, "num_key_value_heads": 1,
        "head_dim": 256, "sliding_window": 128, "vocab_size": 49152, "tie_word_embeddings": True,
    },
    # This one only shows that a benchmark runs.
    "tiny": {
        "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2,
        "num_attention_heads": 4, "num_key_value_heads": 2, "vocab_size": 512,
        "tie_word_embeddings": True,
    },
}  # fmt: skip


class Case(NamedTuple):
    prompts: int
    new_tokens: int
    ignore_eos: bool


CASES = {
    "fixed": Case(4, 64, ignore_eos=True),
    "ragged": Case(8, 256, ignore_eos=False),
    "wide": Case(16, 128, ignore_eos=True),
}


def parser_for(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument(
        "gsm8k", type=Path, nargs="?", help=f"openai/grade-school-math's train.jsonl: {REAL_MODEL}"
    )
    source.add_argument("--shape", choices=SHAPES, help="random weights and prompts; no download")
    parser.add_argument("--layers", type=positive, help="with --shape, in place of its own count")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument(
        "--precision", choices=["fp32", "bf16"], help="default: bf16 if the device has it"
    )
    return parser


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def write_random_model(folder: Path, shape: dict[str, Any], device: str) -> None:
    """Its tokens are the numbers up to the vocabulary's size, and 0 ends a response."""
    ids = {"bos_token_id": None, "pad_token_id": None, "eos_token_id": 0}
    config = AutoConfig.for_model(**{"model_type": "qwen2"} | shape | ids)
    set_seed(0)
    with torch.device(device):  # A CPU takes minutes to draw the weights of a 7B model.
        model = AutoModelForCausalLM.from_config(config, dtype="bfloat16")
    # With a deviation of 5, that token's logit now and then outweighs all the others.
    ending = model.lm_head.weight.data[0]
    ending *= 5 / ending.norm()
    model.save_pretrained(folder)
    words = Tokenizer(models.WordLevel({str(i): i for i in range(shape["vocab_size"])}, "1"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, eos_token="0", pad_token="0")
    tokenizer.chat_template = "{{ messages[0]['content'] }}"
    tokenizer.save_pretrained(folder)


def _random_rows() -> list[dict[str, str]]:
    """About as long as GSM8K's."""
    dice = random.Random(0)
    return [
        {
            "question": " ".join(dice.choices(["2", "3", "5", "7"], k=dice.randint(60, 130))),
            "answer": "#### 1",
        }
        for _ in range(1024)
    ]


class Workload:
    """Writes its files into `folder`, and measures what the device can do."""

    def __init__(self, options: argparse.Namespace, folder: Path) -> None:
        if options.shape:
            self.model = folder / "model"
            layers = {"num_hidden_layers": options.layers} if options.layers else {}
            write_random_model(self.model, SHAPES[options.shape] | layers, options.device)
            torch.cuda.empty_cache()
            rows = _random_rows()
        else:
            rows = read_lines(options.gsm8k)
            self.model = fetch_model(REAL_MODEL)
        self.rows = [
            {
                "prompt": [{"role": "user", "content": row["question"]}],
                "answer": row["answer"].rpartition("####")[2].replace(",", "").strip(),
            }
            for row in rows
        ]
        self.data = folder / "rows.jsonl"
        self.data.write_text("\n".join(map(json.dumps, self.rows)))
        self.config = json.loads((self.model / "config.json").read_text())
        with torch.device("meta"):
            layers = AutoModelForCausalLM.from_config(
                AutoConfig.from_pretrained(self.model)
            ).model.layers
        self.layer_weights: int = sum(p.numel() for p in layers.parameters() if p.dim() == 2)
        """The number of weights in the matrices of all layers."""

        self.device: str = options.device
        has_bf16 = self.device == "cuda" or "avx512_bf16" in Path("/proc/cpuinfo").read_text()
        self.precision: str = options.precision or ("bf16" if has_bf16 else "fp32")
        self.element_bytes = 2 if self.precision == "bf16" else 4
        self._is_tiny = options.shape == "tiny"
        self.measure_limits()

    def measure_limits(self) -> None:
        command = [sys.executable, "-B", str(ROOT / "bench/limits.py"), self.device, self.precision]
        limits = json.loads(subprocess.check_output(command + ["quick"] * self._is_tiny))
        self.flops_limit: float = limits["flops"]
        self.bandwidth_limit: float = limits["bytes"]
        print(
            f"{limits['name']}, {self.precision}: matrix products at {self.flops_limit / 1e9:.0f}"
            f" GFLOP/s, memory read at {self.bandwidth_limit / 1e9:.0f} GB/s",
            flush=True,
        )

    def job(self, case: Case, steps: int) -> dict[str, Any]:
        return {
            "model": str(self.model),
            "steps": steps,
            "device": self.device,
            "precision": self.precision,
            "data": {"train": str(self.data), "prompts_per_step": case.prompts, "shuffle": False},
            "reward": [{"python": f"{ROOT}/examples/trl_rewards.py:correct"}],
            "grpo": {"samples_per_prompt": SAMPLES},
            "optimizer": {"lr": 1e-6},
            "rollout": {"max_new_tokens": case.new_tokens, "ignore_eos": case.ignore_eos},
            "checkpoint": {"every": 0},
        }

    @property
    def head_weights(self) -> int:
        return int(self.config["vocab_size"] * self.config["hidden_size"])

    @property
    def cache_bytes_per_token(self) -> int:
        return int(self.config["num_hidden_layers"] * 2 * self._key_width * self.element_bytes)

    @property
    def _key_width(self) -> int:
        heads, kv_heads = self.config["num_attention_heads"], self.config["num_key_value_heads"]
        return int(self.config["hidden_size"] // heads * kv_heads)

    def forward_flops(self, prompt: float, responses: list[float]) -> float:
        """The least for one group: its prompt once, and logits only for responses."""
        tokens = prompt + sum(length - 1 for length in responses)
        pairs = prompt**2 / 2 + sum((length - 1) * (prompt + length / 2) for length in responses)
        attention = 2 * self.config["hidden_size"] * self.config["num_hidden_layers"] * pairs
        weights = self.layer_weights * tokens + self.head_weights * sum(responses)
        return float(2 * (weights + attention))
