"""Writes tests/fixtures/sft.json: the tokens, labels and loss of TRL's SFTTrainer.

    unshare --net --map-root-user PEERS/bin/python tests/oracle/make_sft.py

PEERS is the environment of environments/peers.txt.
"""

import json
import os
import tempfile
from importlib.metadata import version
from pathlib import Path

os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1")

from datasets import Dataset
from transformers import AutoTokenizer
from trl import SFTConfig, SFTTrainer

FIXTURES = Path(__file__).parents[1] / "fixtures"
MODEL = FIXTURES / "qwen2"
PAIRS = [("What is 2 + 3?", "It is 5."), ("Count é to three: ", "one, two, three"), ("1", "22")]
# TRL needs {% generation %} to find the assistant's turns, and rankherd does not.
MARKED_TEMPLATE = (
    "{% for m in messages %}<|turn|>{{ m.role }}\n"
    "{% if m.role == 'assistant' %}{% generation %}{{ m.content }}<|end|>\n{% endgeneration %}"
    "{% else %}{{ m.content }}<|end|>\n{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)


def chat(question, answer):
    return [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]


def case(rows, template=None):
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    tokenizer.chat_template = template or tokenizer.chat_template
    with tempfile.TemporaryDirectory() as scratch:
        config = SFTConfig(
            scratch,
            max_steps=1,
            per_device_train_batch_size=len(rows),
            assistant_only_loss=template is not None,
            model_init_kwargs={"dtype": "float32"},
            bf16=False,
            use_cpu=True,
            logging_steps=1,
            report_to="none",
            save_strategy="no",
        )
        trainer = SFTTrainer(
            str(MODEL), config, train_dataset=Dataset.from_list(rows), processing_class=tokenizer
        )
        batches = [trainer.data_collator([row]) for row in trainer.train_dataset]
        trainer.train()
    step = trainer.state.log_history[0]
    # TRL's denominator also counts a row's first token if that has a label, though it gets no loss.
    labelled = [batch["labels"][0] != -100 for batch in batches]
    scale = (sum(row.sum() for row in labelled) / sum(row[1:].sum() for row in labelled)).item()
    return {
        "rows": rows,
        "template": template,
        "input_ids": [batch["input_ids"][0].tolist() for batch in batches],
        "loss_mask": [[0, *(batch["labels"][0, 1:] != -100).int().tolist()] for batch in batches],
        "loss": step["loss"] * scale,
        "grad_norm": step["grad_norm"] * scale,
    }


def main():
    system = [{"role": "system", "content": "Be brief."}]
    turns = [chat(*pair) for pair in PAIRS]
    cases = {
        "texts": case([{"prompt": q, "completion": a} for q, a in PAIRS]),
        "pairs_of_messages": case([{"prompt": t[:1], "completion": t[1:]} for t in turns]),
        "conversations": case(
            [{"messages": system + turns[0] + turns[1]}, {"messages": turns[2]}], MARKED_TEMPLATE
        ),
        "language_modelling": case([{"text": q + a} for q, a in PAIRS]),
    }
    fixture = {"versions": {"trl": version("trl")}, "cases": cases}
    (FIXTURES / "sft.json").write_text(json.dumps(fixture) + "\n")


if __name__ == "__main__":
    main()
