"""Files as people save them just work; bad ones are refused before any model worker starts."""

import codecs
import json
import shutil

import pytest
from harm import empty_hub
from product import ENDLESS, FIXTURES, wait_for

ROWS = [{"prompt": f"Café number {n}?", "answer": n} for n in range(3)]
CLEAN = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def assert_refused(product, overrides, *messages):
    stderr = product.run(*overrides, status=2).stderr
    for message in messages:
        assert message in stderr
    assert not product.out.exists()
    assert product.processes() == []


@pytest.mark.slow
def test_encodings_line_ends_and_blank_lines_change_nothing(product):
    def samples(contents):
        data = product.write("rows.jsonl", contents)
        shutil.rmtree(product.out, ignore_errors=True)
        product.run(f"data.train={data}", "steps=1")
        return product.samples()

    clean = samples(CLEAN)
    windows = CLEAN.replace("\n", "\r\n \r\n")
    assert samples(codecs.BOM_UTF8 + windows.encode()) == clean
    assert samples(windows.encode("utf-16")) == clean
    assert samples("\n" + CLEAN.replace("\n", "\r").rstrip()) == clean


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"prompt": "a", "answer": 1,}', "not valid JSON at column"),
        (b'["a", 1]', "one JSON object"),
        (b'{"prompts": "a", "answer": 1}', "did you mean data.prompt_key=prompts?"),
        (b'{"prompt": "", "answer": 1}', "'prompt' is empty"),
        (b'{"prompt": 7, "answer": 1}', "'prompt' must be text, or a list of messages"),
        (b'{"prompt": "a"}', "there is no 'answer'"),
        (b'{"prompt": "a", "answer": "many"}', "needs one number in 'answer'"),
        (b'{"prompt": "a", "answer": "1/2"}', "needs one number in 'answer'"),
        (b'{"prompt": "a", "answer": NaN}', "'answer' is empty"),
        (b'{"prompt": "caf\xe9", "answer": 1}', "save the file as UTF-8"),
        (b'{"prompt": "\\ud800", "answer": 1}', "not valid Unicode"),
        (b'{"prompt": [{"role": "cat", "content": "a"}], "answer": 1}', "unknown role cat"),
        (b'{"prompt": "a", "answer": 1, "images": ["a.png"]}', "has images"),
        pytest.param(b"[" * 200000, "nested too deep", id="nested"),
    ],
)
def test_a_bad_row_is_named_by_file_and_line(product, line, cause):
    data = product.write("rows.jsonl", CLEAN.encode() + b"\n" + line)
    assert_refused(
        product, [f"data.train={data}", "reward=[{builtin: gsm8k}]"], f"{data}:5: ", cause
    )


@pytest.mark.slow
def test_a_last_row_that_is_one_token_too_long_is_refused_dropped_or_cut(product):
    rows = [{"prompt": "~" * length} for length in (9, 9, 9, 10)]
    data = product.write_rows("rows.jsonl", rows)
    job = [f"data.train={data}", "data.chat_template=none", "data.max_prompt_tokens=10", "steps=2"]
    assert_refused(product, job, f"{data}:4: the prompt has 11 tokens")

    assert "dropped 1 prompt" in product.run(*job, "data.overlong=drop").stdout
    assert {sample["row"] for sample in product.samples()} == {0, 1, 2}

    shutil.rmtree(product.out)
    assert "1 prompt" in product.run(*job, "data.overlong=truncate").stdout
    samples = product.samples()
    assert {len(sample["prompt_ids"]) for sample in samples if sample["row"] == 3} == {10}


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("optimiser.lr=1", "did you mean 'optimizer'?"),
        ("data.train=absent.jsonl", "there is no file"),
        ("data.prompts_per_step=82", "has 81 usable rows"),
        ("model=./absent", "there is no folder"),
        ("model=nobody/nothing", "'nobody/nothing' is not a folder, and downloading it failed"),
        ("reward=[{python: 'absent.py:f'}]", "there is no Python file"),
        ("--listen=0.0.0.0:0", "pass --insecure"),
        ("--no-such-flag", "--no-such-flag"),
    ],
)
def test_a_bad_setting_is_refused(product, override, message):
    assert_refused(product, [override], message)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("import absent_package", "No module named 'absent_package'"),
        ("\ndef score(:", "line 2"),
        ("def scores(a, b, c): pass", "has no function 'score'; it has scores"),
        ("def score(text): pass", "a reward takes (data_source, solution_str"),
        ("def score(text, ground_truth, method): pass", "a reward takes"),
    ],
)
def test_a_broken_reward_is_refused(product, source, message):
    assert_refused(product, [product.python_reward(source)], "my_reward.py", message)


def test_a_reward_gets_the_arguments_that_it_names(product):
    source = "def score(solution_str, ground_truth, method='strict'): return len(solution_str)"
    product.run(product.python_reward(source), "steps=1")
    assert all(s["reward"] == len(s["response"]) for s in product.samples())


@pytest.mark.parametrize(
    ("model", "cause"),
    [("models/caht", "is neither a folder nor a model"), ("org/model@v9", "no revision 'v9'")],
)
def test_a_hub_that_refuses_a_name_is_not_all_that_the_error_tells(product, model, cause):
    with empty_hub(product, 403):
        assert cause in product.run(f"model={model}", status=2).stderr


def test_a_bad_model_is_refused_before_any_model_worker_starts(cluster, product):
    model = shutil.copytree(FIXTURES / "qwen3", product.folder / "model")
    config = (model / "config.json").read_text()
    (model / "config.json").write_text(config.replace('"silu"', '"relu"'))
    refused = product.call("submit", product.job, f"model={model}", status=2)
    assert 'hidden_act = "relu" is not supported' in refused.stderr
    assert product.status()["jobs"] == []

    # What goes bad while a job is queued is caught by its driver.
    (model / "config.json").write_text(config)
    job = cluster.submit(f"model={model}", "policy.parallel.dp=3")
    (model / "model.safetensors").write_bytes(b"")
    cluster.start_agent("n2")
    product.call("logs", job, "--follow")
    assert cluster.job(job)["error"]["kind"] == "INVALID_JOB"
    assert {actor["role"] for actor in cluster.job(job)["actors"]} == {"driver", "reward"}


def test_a_folder_that_holds_a_run_or_other_files_is_left_as_it_is(product):
    product.run("steps=1")
    metrics = (product.out / "metrics.jsonl").read_text()
    assert "already holds a run" in product.run(status=2).stderr
    product.run("--resume", "data.train=absent.jsonl", status=2)
    assert (product.out / "metrics.jsonl").read_text() == metrics

    product.out = product.folder
    assert "already holds job.yaml" in product.run("--resume", status=2).stderr


def test_a_folder_in_use_is_refused_even_with_resume(product):
    product.start_endless_run()
    assert "in use" in product.run("--resume", status=2).stderr


def test_of_two_simultaneous_runs_in_one_folder_one_is_refused(product):
    runs = [product.start("run", product.job, ENDLESS, "--out", product.out) for _ in range(2)]
    (loser,) = wait_for(lambda: [run for run in runs if run.poll() is not None])
    assert "in use" in product.finish(loser, status=2).stderr
    runs.remove(loser)
    assert any(line.startswith("step") for line in runs[0].stdout)


def test_secrets_reach_the_reward_and_no_file(product):
    product.env["MY_SECRET"] = "swordfish"
    source = "import os\ndef score(*_): return len(os.environ['MY_SECRET'] + os.environ['PLAIN'])"
    product.run(product.python_reward(source), "env={MY_SECRET: null, PLAIN: abc}", "steps=1")
    assert product.metrics()[0]["critic/rewards/mean"] == 12
    assert not [p for p in product.out.rglob("*") if p.is_file() and b"swordfish" in p.read_bytes()]
