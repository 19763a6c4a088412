"""The same rows give the same job in every format and schema, and a bad file is named."""

import csv
import gzip
import io
import json
import random
import shutil

import pytest
from product import FIXTURES
from transformers import AutoTokenizer

from rankherd._data import json_rows, prompts
from rankherd._data.columns import Columns, as_text
from rankherd._data.rows import read_rows
from rankherd._data.tokenizer import Tokenizer
from rankherd._hosts.channel import InputError

ROWS = [
    {"prompt": 'Café, "two"; or\nthree?', "answer": 2},
    {"prompt": "7", "answer": -1.5},
    {"prompt": "[1]\tb", "answer": 30},
]
KEYS = {"prompt_key": "prompt", "answer_key": "answer", "image_key": "images"}


def table(rows=ROWS, header=("prompt", "answer"), **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows([header, *(row.values() for row in rows)])
    return text.getvalue()


def parquet(rows, **options):
    arrow, writer = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    data = io.BytesIO()
    writer.write_table(arrow.Table.from_pylist(rows), data, **options)
    return data.getvalue()


def read(path):
    columns = Columns(KEYS, "any", reads_images=False)
    return [
        (columns.prompt(row), as_text(columns.answer(row))) for row in read_rows(path, "prompt")
    ]


FILES = {
    "plain.csv": table(),
    "excel.csv": "\ufeffsep=;\r\n" + table(header=("Prompt", " ANSWER"), delimiter=";") + ";\r\n",
    "titled.CSV": "Prompt\n\nSums, of 2026\n" + table(quoting=csv.QUOTE_ALL, lineterminator="\n\n"),
    "joined.csv": table(ROWS[:1]) + "\ufeff" + table(ROWS[1:]),
    "indexed.csv": table([{"": 0, **row} for row in ROWS], ("", "prompt", "answer")),
    "tabs.tsv": table(delimiter="\t").encode("utf-16"),
    "wide.csv": table().encode("utf-32"),
    "big-endian.csv": ("\ufeff" + table()).encode("utf-16-be"),
    "packed.csv.gz": gzip.compress(table().encode(), mtime=0),
    "array.json": "\ufeff" + json.dumps(ROWS, indent=2),
    "array.jsonl": json.dumps(ROWS),
    "lines.json": "\r\n".join(map(json.dumps, ROWS)),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}),
    "columns.json": json.dumps({key: [row[key] for row in ROWS] for key in ROWS[0]}),
    "pandas.json": json.dumps({k: dict(enumerate(row[k] for row in ROWS)) for k in ROWS[0]}),
    "split.json": json.dumps({"columns": [*ROWS[0]], "data": [[*r.values()] for r in ROWS]}),
    "index.json": json.dumps(dict(enumerate(ROWS))),
    "inches.csv": 'Sums, "easy" ones for 12" screens\n"Best of\n' + table(),
    "described.csv": "Columns: id, prompt, answer\n" + table(),
    "shouted.jsonl": "\n".join(json.dumps({k.upper(): v for k, v in r.items()}) for r in ROWS),
}


@pytest.mark.parametrize("name", [*FILES, "snappy.parquet", "zstd.parquet"])
def test_a_file_as_people_save_it_gives_the_same_rows(product, name):
    contents = FILES.get(name) or parquet(ROWS, compression=name.partition(".")[0])
    assert read(product.write(name, contents)) == [(r["prompt"], str(r["answer"])) for r in ROWS]


@pytest.mark.parametrize(
    ("name", "contents", "message"),
    [
        ("a.csv", "prompt,answer\na,1\nb, or c,2\n", "a.csv:3: the row has 3 cells"),
        ("a.csv", 'prompt,answer\n"a\nb",1\n"c,2\nd,3\n', "a.csv:4: unexpected end of data"),
        (
            "a.csv",
            "question;answer\na;1\n",
            "a.csv:2: there is no 'prompt' (the row has question, answer)",
        ),
        ("a.csv", "prompt,answer,answer\na,1,2\n", "a.csv:1: two columns are named 'answer'"),
        ("a.csv", "prompt,answer\na,\n", "a.csv:2: 'answer' is empty"),
        ("a.csv", b"prompt,answer\ncaf\xe9,1\n", "a.csv:2: this is not valid Unicode"),
        ("a.csv", b"PK\x03\x04", "a.csv is a workbook"),
        ("a.csv.gz", gzip.compress(b"prompt\n" * 99, mtime=0)[:-9], "cannot read"),
        ("a.json", '[{"prompt": "a", "answer": 1},\n{"prompt": }]', "a.json:2: not valid JSON"),
        ("a.json", '[{"prompt": "a", "answer": 1}', "a.json:1: not valid JSON"),
        ("a.json", '[{"prompt": "a", "answer": 1}, 5]', "a.json, row 1 (from 0): each row must be"),
        ("a.parquet", "version https://git-lfs.example/spec", "git lfs pull"),
        ("a.parquet", "PAR1 and no more", "a.parquet: not valid Parquet"),
        ("a.feather", "ARROW1\0\0 and no more", "a.feather: not valid Arrow"),
    ],
)
def test_a_bad_file_is_named_with_its_row_and_cause(product, name, contents, message):
    if name.endswith("parquet"):
        pytest.importorskip("pyarrow.parquet")
    with pytest.raises(InputError) as refusal:
        read(product.write(name, contents))
    assert message in str(refusal.value)


@pytest.mark.parametrize("seed", range(20))
def test_random_text_survives_each_format_wherever_reading_pauses(product, monkeypatch, seed):
    dice = random.Random(seed)
    monkeypatch.setattr(json_rows, "_CHUNK", dice.randint(1, 40))
    texts = [
        "x" + "".join(dice.choices('ab ,;\t"\n\\é😀[]{}', k=dice.randint(0, 30))) for _ in range(9)
    ]
    rows = [{"prompt": text, "answer": f"00{n}"} for n, text in enumerate(texts)]
    expected = [tuple(row.values()) for row in rows]
    assert read(product.write("a.csv", table(rows, delimiter=dice.choice(",;\t")))) == expected
    assert (
        read(product.write("a.json", json.dumps(rows, indent=dice.choice([None, 1])))) == expected
    )


def test_messages_in_a_cell_are_messages(product):
    messages = [{"role": "system", "content": "it's"}, {"role": "user", "content": "b"}]
    cells = [json.dumps(messages), repr(messages), repr(messages).replace("}, {", "}\n {")]
    rows = [{"prompt": cell, "reward_model": "{'ground_truth': '4'}"} for cell in cells]
    assert read(product.write("a.csv", table(rows, list(rows[0])))) == [(messages, "4")] * 3


@pytest.mark.parametrize("delimiter", ",;\t")
@pytest.mark.parametrize("text", ["Fill in:\nname,prompt,answer\nnow", "Odd: quick, prompt, slow"])
def test_a_row_is_not_taken_for_the_header(product, text, delimiter):
    rows = [{"prompt": prompt, "answer": "a"} for prompt in (text, "Red, green, blue", "1, 2, 3")]
    path = product.write("a.csv", table(rows, delimiter=delimiter))
    assert read(path) == [tuple(row.values()) for row in rows]


def test_a_long_check_reports_how_far_it_is(product, monkeypatch):
    monkeypatch.setattr(prompts, "REPORT_SECONDS", 0)
    data = {**KEYS, "max_prompt_tokens": 99, "chat_template": "none", "chat_template_kwargs": "{}"}
    data["date"] = "2026-01-01T00:00:00"
    columns = Columns(data, "any", reads_images=False)
    rows = prompts.PromptSet(
        Tokenizer(FIXTURES / "llama"), data, columns, prompts.Limits(999, 99), None
    )
    path, lines = product.write_rows("a.jsonl", ROWS), []
    rows.read([path], lines.append, trains=True)
    assert lines == [f"checking the data, at {path}:{line}" for line in (1, 2, 3)]


def test_a_content_in_text_parts_is_text(product):
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    row = {"prompt": [{"role": "user", "content": parts}], "answer": 1}
    path = product.write("a.jsonl", json.dumps(row))
    assert read(path) == [([{"role": "user", "content": "ab"}], "1")]
    for kind, cause in [("audio", "text as their 'content'"), ("image", "reads only text")]:
        parts.append({"type": kind})
        with pytest.raises(InputError, match=cause):
            read(product.write("a.jsonl", json.dumps(row)))


def test_verls_ground_truth_comes_before_a_worked_answer(product):
    row = {**verl_row(3), "answer": "Three and one make four."}
    assert read(product.write("a.jsonl", json.dumps(row)))[0][1] == "4"
    row["reward_model"]["ground_truth"] = ""
    with pytest.raises(InputError, match=r"'reward_model\.ground_truth' is empty"):
        read(product.write("a.jsonl", json.dumps(row)))


def test_a_misspelt_answer_key_is_refused_for_a_python_reward_too(product):
    data = product.write("rows.csv", table())
    reward = product.python_reward("def score(*_): return 1")
    refused = product.run(f"data.train={data}", reward, "data.answer_key=anser", status=2)
    assert "did you mean data.answer_key=answer?" in refused.stderr


def test_nested_and_missing_values_in_parquet_are_as_they_were_written(product):
    rows = [
        {"turns": [{"role": "user", "calls": [1, None]}, None], "info": {"inner": {"n": 1}}},
        {"turns": None, "info": None},
        {"turns": [], "info": {"inner": None}},
    ] * 700
    path = product.write("a.parquet", parquet(rows, row_group_size=1500))
    assert [row.fields for row in read_rows(path, "prompt")] == rows


def test_a_feather_file_gives_its_rows(product):
    arrow = pytest.importorskip("pyarrow")
    rows = [{"pair": [n, -n] if n % 3 else None, "list": [n] * (n % 4)} for n in range(2500)]
    schema = arrow.schema(
        {"pair": arrow.list_(arrow.int64(), 2), "list": arrow.list_(arrow.int64())}
    )
    options = arrow.ipc.IpcWriteOptions(compression="lz4")
    with arrow.ipc.new_file(product.folder / "a.feather", schema, options=options) as writer:
        writer.write_table(arrow.Table.from_pylist(rows, schema))
    assert [row.fields for row in read_rows(product.folder / "a.feather", "prompt")] == rows


@pytest.mark.parametrize("pattern", ["mixed.parquet", "saved/train/*.arrow"])
def test_what_datasets_wrote_has_the_values_that_it_reads_back(pattern):
    folder = FIXTURES / "datasets"
    rows = [
        row.fields for path in sorted(folder.glob(pattern)) for row in read_rows(path, "prompt")
    ]
    assert rows == json.loads((folder / "expected.json").read_text())


def test_a_saved_data_set_gives_each_key_its_own_split(cluster, product):
    saved = shutil.copytree(FIXTURES / "datasets/saved", product.folder / "saved")
    shutil.copy(saved / "train/data-00000-of-00002.arrow", saved / "train/cache-0a1b.arrow")
    reward = product.python_reward("def score(a, b, c): return ['green', 4, [2, 3]].index(c)")
    job = cluster.submit("data.train=saved/", "data.validation=saved", reward, "steps=2")
    assert cluster.await_end(job)["state"] == "SUCCEEDED"
    assert {(s["row"], s["reward"]) for s in product.samples()} == {(0, 0), (1, 1), (2, 2)}
    assert product.metrics()[-1]["val-core/test/reward/mean@1"] == 1


@pytest.mark.parametrize(
    ("fields", "name"),
    [
        ({"agent_name": "tool_agent"}, "agent_name 'tool_agent'"),
        ({"extra_info": {"tools_kwargs": {"add": {"create_kwargs": {"n": 1}}}}}, "tools_kwargs"),
        ({"extra_info": {"interaction_kwargs": {"name": "tutor"}}}, "interaction_kwargs"),
    ],
)
def test_verls_rows_with_tools_are_refused_by_name(product, fields, name):
    one_turn = [
        {**verl_row(0), **fields, "agent_name": "single_turn_agent"},
        {**verl_row(1), "extra_info": {"tools_kwargs": {"add": None}}},
        {"prompt": "Who took the call?", "agent_name": "the night shift"},
    ]
    data = product.write_rows("rows.jsonl", [*one_turn, verl_row(2) | fields])
    refused = product.run(f"data.train={data}", status=2)
    assert f"rows.jsonl:4: the row has verl's {name}" in refused.stderr


def verl_row(index):
    return {
        "data_source": "openai/gsm8k",
        "prompt": [{"role": "user", "content": f"What is {index} and 1?"}],
        "ability": "math",
        "reward_model": {"style": "rule", "ground_truth": str(index + 1)},
        "extra_info": {"split": "train", "index": index},
    }


@pytest.mark.slow
def test_verls_parquet_files_and_reward_need_no_keys_and_a_glob_is_a_list(product):
    source = """
def score(data_source, solution_str, ground_truth, extra_info=None):
    assert data_source == "openai/gsm8k" and ground_truth == str(extra_info["index"] + 1)
    assert extra_info["num_turns"] is None
    return {"score": extra_info["index"], "acc": True, "pred": "text"}
"""
    for part in range(2):
        product.write(f"part-{part}.parquet", parquet([verl_row(3 * part + n) for n in range(3)]))
    job = [product.python_reward(source), "data.system_prompt=Be brief."]
    product.run(*job, "data.train=part-*.parquet", "steps=1")
    product.run(*job, "data.train=[part-0.parquet, part-1.parquet]", "steps=2", "--resume")
    samples = product.samples()
    assert {(s["row"], s["reward"]) for s in samples} == {(n, n) for n in range(6)}
    assert product.metrics()[0]["rewards/score/acc/mean"] == 1
    messages = [{"role": "system", "content": "Be brief."}, *verl_row(samples[0]["row"])["prompt"]]
    tokenizer = AutoTokenizer.from_pretrained(FIXTURES / "llama")
    expected = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert samples[0]["prompt_ids"] == expected

    swapped = product.run(*job, "data.train=[part-1.parquet, part-0.parquet]", "--resume", status=2)
    assert "the checksum of data.train" in swapped.stderr


def test_a_row_far_into_a_file_is_checked_as_the_first_are(product):
    def refusal(last):
        data = product.write_rows("rows.jsonl", [{"prompt": "Hello"}] * 3000 + [{"prompt": last}])
        return product.run(f"data.train={data}", "data.max_prompt_tokens=200", status=2).stderr

    assert "rows.jsonl:3001: the prompt has" in refusal("~" * 200)
    assert "rows.jsonl:3001: the chat template" in refusal([{"role": "cat", "content": "a"}])


def test_submit_sends_every_data_file_along(cluster, product):
    for name in ("a-1.csv", "a-2.csv", "held.csv"):
        product.write(name, table())
    job = cluster.submit("data.train=a-?.csv", "data.validation=held.csv", "steps=2")
    assert cluster.await_end(job)["state"] == "SUCCEEDED"
    assert {s["row"] for s in product.samples()} == set(range(6))
    assert "val-core/held/reward/mean@1" in product.metrics()[-1]
