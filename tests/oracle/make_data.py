"""Has `datasets` write data and read it back, and verl score GSM8K responses, for the fixtures.

Run it with the Python of the `peers` environment, in a network namespace with loopback alone.
"""

import json
import os
import random
import shutil
import tempfile
from pathlib import Path

os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1", HF_UPDATE_DOWNLOAD_COUNTS="0")

import datasets
from verl.utils.reward_score import gsm8k

FIXTURES = Path(__file__).resolve().parents[1] / "fixtures"
# Answers of several types and mappings with uneven keys both become columns of JSON.
ROWS = [
    {
        "prompt": [{"role": "user", "content": "Which colour is grass?"}],
        "answer": "green",
        "reward_model": {"ground_truth": "green"},
        "extra_info": {"checks": [{"kind": "word", "value": "green"}]},
    },
    {
        "prompt": [{"role": "user", "content": "What is 2 + 2?", "name": "pupil"}],
        "answer": 4,
        "reward_model": {"ground_truth": 4, "style": "rule"},
        "extra_info": {"checks": [{"kind": "number", "value": 4}, {"kind": "any", "value": None}]},
    },
    {
        "prompt": [{"role": "user", "content": "Name two primes."}],
        "answer": [2, 3],
        "reward_model": {"ground_truth": [2, 3]},
        "extra_info": {"checks": []},
    },
]


def write_data(folder):
    shutil.rmtree(folder, ignore_errors=True)
    with tempfile.TemporaryDirectory() as scratch:
        lines = Path(scratch) / "rows.jsonl"
        lines.write_text("".join(json.dumps(row) + "\n" for row in ROWS))
        table = datasets.Dataset.from_json(str(lines), cache_dir=scratch)
        splits = datasets.DatasetDict(train=table, test=table.select([1]))
        splits.save_to_disk(folder / "saved", num_shards={"train": 2, "test": 1})
        table.to_parquet(folder / "mixed.parquet")
        read_back = datasets.Dataset.from_parquet(str(folder / "mixed.parquet"), cache_dir=scratch)
        assert list(read_back) == list(datasets.load_from_disk(folder / "saved")["train"])
        (folder / "expected.json").write_text(json.dumps(list(read_back)) + "\n")
    # Only the presence of these files matters, and they name the scratch folder.
    for description in folder.rglob("dataset_info.json"):
        features = json.loads(description.read_text())["features"]
        description.write_text(json.dumps({"features": features}) + "\n")


def write_gsm8k_scores(path):
    dice = random.Random(0)
    pieces = ["#### ", "#### ", "####", "72", "72", "7,2", "-", "$", ".", ".0", " ", "\n", "so"]
    responses = ["####72", "#### $72", "#### 72.", "#### 72", "#### 5 #### 72", "#### 72 #### x"]
    responses += ["#### 72" + letter * count for letter in "xé" for count in (293, 294)]
    responses += ["".join(dice.choices(pieces, k=dice.randint(2, 6))) for _ in range(300)]
    cases = [[response, gsm8k.compute_score(response, "72")] for response in responses]
    path.write_text(json.dumps({"answer": "72", "cases": cases}, ensure_ascii=False) + "\n")


if __name__ == "__main__":
    write_data(FIXTURES / "datasets")
    write_gsm8k_scores(FIXTURES / "gsm8k_strict.json")
