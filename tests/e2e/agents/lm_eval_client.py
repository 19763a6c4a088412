"""Runs two local tasks of lm-eval against a server: lm_eval_client.py URL TOKENIZER."""

import json
import os
import sys
from pathlib import Path

os.environ.update(HF_DATASETS_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1", HF_HOME=os.getcwd())

import lm_eval
from lm_eval.tasks import TaskManager

rows = [{"question": f"What is {n} plus 1?", "label": 1} for n in (1, 2)]
Path("rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
common = {
    "dataset_path": "json",
    "dataset_kwargs": {"data_files": {"test": "rows.jsonl"}},
    "test_split": "test",
    "doc_to_text": "question",
    "doc_to_target": "label",
}
generation = {"until": ["never"], "max_gen_toks": 8, "do_sample": False}
tasks = [
    common
    | {"task": "choose", "output_type": "multiple_choice", "doc_to_choice": ["two", "3 or 4"]},
    common | {"task": "write", "output_type": "generate_until", "generation_kwargs": generation},
]
results = lm_eval.simple_evaluate(
    "local-completions",
    {"base_url": f"{sys.argv[1]}/completions", "model": sys.argv[2], "max_retries": 1},
    tasks,
    batch_size=2,
    task_manager=TaskManager(include_defaults=False),
)["samples"]
scored = [
    [*asked, found[0]]
    for sample in results["choose"]
    for asked, found in zip(sample["arguments"], sample["filtered_resps"], strict=True)
]
generated = [[own["arguments"][0][0], own["filtered_resps"][0]] for own in results["write"]]
print(json.dumps({"scored": scored, "generated": generated}))
