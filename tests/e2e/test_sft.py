"""Supervised fine-tuning, held to TRL's SFTTrainer (see make_sft.py) and to transformers."""

import json

import pytest
import torch
from outcomes import outcome, undisturbed
from product import DEVICES, FIXTURES, labels
from replay import gradient_error, load_model
from transformers import AutoTokenizer

MODEL = FIXTURES / "qwen2"
TRL = json.loads((FIXTURES / "sft.json").read_text())["cases"]
SUMS = [{"prompt": f"What is {n} + 1?", "completion": f"It is {n + 1}."} for n in range(12)]


def job(product, rows, *more, name="rows.jsonl"):
    data = product.write(name, rows) if isinstance(rows, str) else product.write_rows(name, rows)
    return ["algorithm=sft", "reward=null", f"model={MODEL}", f"data.train={data}", *more]


def chat(*texts):
    return [{"role": ("user", "assistant")[i % 2], "content": t} for i, t in enumerate(texts)]


def trained_texts(product):
    """For each sequence, the text that is trained."""
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    return [
        tokenizer.decode(torch.tensor(s["input_ids"])[torch.tensor(s["loss_mask"]).bool()])
        for s in product.samples()
    ]


def cross_entropy(model, samples):
    total = 0
    for sample in samples:
        tokens, mask = torch.tensor([sample["input_ids"]]), torch.tensor([sample["loss_mask"]])
        total += model(tokens, labels=tokens.where(mask.bool(), -100)).loss * mask.sum()
    return total / sum(sum(sample["loss_mask"]) for sample in samples)


@pytest.mark.parametrize("form", TRL)
def test_tokens_masks_and_loss_are_trls(product, form):
    truth = TRL[form]
    template = "none" if form == "texts" else "auto"
    if truth["template"]:
        template = product.write("marked.jinja", truth["template"])
    step = [f"data.prompts_per_step={len(truth['rows'])}", "data.shuffle=false", "steps=1"]
    product.run(*job(product, truth["rows"], f"data.chat_template={template}", *step))
    for name in ("input_ids", "loss_mask"):
        assert [sample[name] for sample in product.samples()] == truth[name]
    (metrics,) = product.metrics()
    assert metrics["train/loss"] == pytest.approx(truth["loss"], abs=1e-5)
    assert metrics["train/grad_norm"] == pytest.approx(truth["grad_norm"], rel=1e-4)


@pytest.mark.parametrize("device", DEVICES)
def test_the_gradient_and_the_validation_loss_are_those_of_transformers(product, device):
    rows = [{"messages": chat("Count", "one " * n, "Go on", "two")} for n in range(1, 7)]
    settings = ["policy.parallel={dp: 2, tp: 2, pp: 2, zero: 3}", "log.gradients=true", "steps=1"]
    settings += ["data.prompts_per_step=6", f"data.validation={product.folder}/rows.jsonl"]
    product.run(*job(product, rows, *settings), f"device={device}", "--share-gpus")
    model = load_model(MODEL)
    cross_entropy(model, product.samples()).backward()
    (metrics,) = product.metrics()
    norm = torch.tensor(metrics["train/grad_norm"])
    assert gradient_error(model, norm, product.out / "gradients/update-1") < 1e-4
    after = cross_entropy(load_model(product.out / "model"), product.samples()).item()
    assert metrics["val/loss"] == pytest.approx(after, abs=1e-5)
    assert after < metrics["train/loss"]


@pytest.mark.slow
def test_it_runs_one_epoch_on_the_policy_alone_and_recovers_to_the_same_bits(product):
    sums = job(product, SUMS, "steps=null", "policy.parallel.dp=2")
    assert list(json.loads(product.call("plan", product.job, *sums, "--json").stdout)["roles"]) == [
        "policy"
    ]
    product.run(*sums, "recovery.max_restarts=1", "--inject=crash:policy/1@3")
    assert labels(product.only_error()["culprits"]) == {"policy/1"}
    assert sorted(sample["row"] for sample in product.samples()) == list(range(12))
    assert outcome(product.out) == undisturbed(product, *sums)


def test_a_template_that_rewrites_earlier_turns_makes_a_sequence_for_each(product):
    template = (
        "{% for m in messages %}{{ m.role }}:"
        "{{ m.content if loop.last else m.content.split('|')[-1] }};{% endfor %}"
        "{% if add_generation_prompt %}assistant:{% endif %}"
    )
    rows = [{"messages": chat("1", "hm|2", "3", "4", "5", "oh|6")}]
    settings = [f"data.chat_template={product.write('t.jinja', template)}", "steps=1"]
    product.run(*job(product, rows, *settings, "data.prompts_per_step=1"))
    assert trained_texts(product) == ["hm|2;", "4;oh|6;"]
    settings[0] = f"data.chat_template={product.write('t.jinja', '{{ messages|length }}')}"
    product.out = product.folder / "refused"
    lost = job(product, [{"messages": chat("1", "<think>hm</think>2")}], *settings)
    assert "leaves out the reply's reasoning" in product.run(*lost, status=2).stderr


def test_a_call_that_the_template_would_leave_out_is_refused(product):
    call = {"type": "function", "function": {"name": "add", "arguments": {}}}
    rows = [{"messages": [*chat("1"), {"role": "assistant", "content": "", "tool_calls": [call]}]}]
    template = product.write("t.jinja", "{% for m in messages %}{{ m.content }};{% endfor %}")
    refused = product.run(*job(product, rows, f"data.chat_template={template}"), status=2)
    assert "leaves out the reply's tool_calls" in refused.stderr
    rows[0]["messages"][-1]["content"] = "add()"
    product.run(*job(product, rows * 3, f"data.chat_template={template}", "steps=1"))
    assert trained_texts(product)[0] == "add();"


def test_a_stop_token_that_begins_the_next_message_is_trained_as_the_end_of_the_turn(product):
    stop = AutoTokenizer.from_pretrained(MODEL).eos_token
    template = "{% for m in messages %}{{ eos_token if m.role == 'user' else ':' }}{{ m.content }}"
    template += "{% endfor %}{{ ':' if add_generation_prompt }}"
    settings = [f"data.chat_template={product.write('glm.jinja', template)}", "steps=1"]
    rows = [{"messages": chat("1", "2", "3", "4")}]
    product.run(*job(product, rows, *settings, "data.prompts_per_step=1"))
    assert trained_texts(product) == [f"2{stop}4{stop}"]


def test_tool_calls_in_parquet_keep_their_own_arguments_and_a_weight_of_0_is_not_trained(product):
    pyarrow, parquet = (pytest.importorskip(name) for name in ("pyarrow", "pyarrow.parquet"))

    def row(arguments):
        call = {"role": "assistant", "content": "", "tool_calls": [{"arguments": arguments}]}
        question, example = chat("1", "2")
        return {"messages": [question, example | {"weight": 0}, question, call]}

    table = pyarrow.Table.from_pylist([row({"a": 1}), row({"b": 2})])
    parquet.write_table(table, product.folder / "calls.parquet")
    template = "{% for m in messages %}{{ m.content }}{{ m.tool_calls }};{% endfor %}"
    settings = [f"data.chat_template={product.write('t.jinja', template)}", "data.shuffle=false"]
    settings += ["data.train=calls.parquet", "data.prompts_per_step=2", "steps=1"]
    product.run(*job(product, [], *settings))
    assert trained_texts(product) == ["[{'arguments': {'a': 1}}];", "[{'arguments': {'b': 2}}];"]


@pytest.mark.parametrize(
    ("name", "rows", "settings"),
    [
        ("rows.csv", "Q,A\nWhat?,0.50\n", ["data.prompt_key=Q", "data.completion_key=A"]),
        ("rows.json", [{"messages": chat("What?", "0.50"), "prompt": "What?"}], []),
        (
            "rows.jsonl",
            [
                {
                    "conversations": [
                        {"from": "human", "value": "?"},
                        {"from": "gpt", "value": "0.50"},
                    ]
                }
            ],
            [],
        ),
    ],
    ids=["csv", "one_object", "sharegpt"],
)
def test_files_work_as_people_save_them(product, name, rows, settings):
    product.run(*job(product, rows, *settings, "data.prompts_per_step=1", "steps=1", name=name))
    assert trained_texts(product) == ["0.50<|end|>\n"]


def test_an_overlong_row_loses_its_end_only_on_request(product):
    rows = [{"prompt": "1", "completion": "2 3 " * 99999}]
    long = job(product, rows, "data.max_prompt_tokens=64", "data.prompts_per_step=1", "steps=1")
    assert "rows.jsonl:1: the row has more tokens than" in product.run(*long, status=2).stderr
    assert "cut the end off 1 row" in product.run(*long, "data.overlong=truncate").stdout
    assert len(product.samples()[0]["input_ids"]) == 64


@pytest.mark.parametrize(
    ("row", "settings", "message"),
    [
        ({"messages": chat("Hello")}, [], "rows.jsonl:13: the row has nothing to train on"),
        ({"prompt": "1", "response": "2"}, [], "there is no 'completion'"),
        ({"prompt": "1", "completion": "2", "image": "a.png"}, [], "sft reads only text"),
        ({"prompt": "1", "completion": float("nan")}, [], "'completion' is empty"),
        ({"prompt": chat("1", "2", "3"), "response": "4"}, [], "there is no 'completion'"),
        ({"conversations": [{"from": "function_call", "value": "1"}]}, [], "'function_call'"),
        (SUMS[0], ["reward=[{builtin: exact}]"], "does not go with `algorithm: sft`"),
    ],
)
def test_a_wrong_job_is_refused_before_any_worker_starts(product, row, settings, message):
    result = product.run(*job(product, [*SUMS, row], *settings), status=2)
    assert message in result.stderr
    assert "loading the model" not in result.stdout


@pytest.mark.slow
def test_a_new_run_goes_on_from_a_checkpoints_weights_and_moments_with_other_data(product):
    in_order = ["data.shuffle=false", "checkpoint.every=2", "steps=2"]
    whole = undisturbed(product, *job(product, SUMS, *in_order, "steps=4"))
    product.run(*job(product, SUMS[:6], *in_order))
    start = f"checkpoint.start_from={product.out}/checkpoints/step-2"
    product.out = product.folder / "second"
    second = job(product, SUMS[6:], *in_order, start, "policy.parallel.dp=1")
    assert "the model's shape" in product.run(*second, f"model={FIXTURES}/wide", status=2).stderr
    product.run(*second, "recovery.max_restarts=1", "--inject=crash:driver/0@2")
    assert labels(product.only_error()["culprits"]) == {"driver/0"}
    assert outcome(product.out)[2] == whole[2]
