"""Prompts have the tokens that transformers gives, and a truncated one keeps its frame."""

import json
import random
import shutil
from datetime import datetime

import pytest
from product import FIXTURES
from transformers import AutoTokenizer

from rankherd._data.columns import Columns
from rankherd._data.prompts import Limits, PromptSet
from rankherd._data.tokenizer import Tokenizer
from rankherd._data.truncation import Truncation
from rankherd._hosts.channel import InputError

CHAT = [{"role": "user", "content": "What is the sum?"}]
BEGUN = [*CHAT, {"role": "assistant", "content": "<think> ", "thinking": "Count"}]
TOOLS = [{"type": "function", "function": {"name": "add", "limit": 2.0, "count": 2}}]
TURNS = "{% for m in messages %}{{ m.role }}:{{ m.thinking }}|{{ m.content }}<|end|>{% endfor %}"
TOKENS = "{{ bos_token }}|{{ eos_token }}|{{ pad_token }}|{{ judge_token }}|What is <new> the sum"


@pytest.fixture
def model(product):
    return shutil.copytree(FIXTURES / "llama", product.folder / "model")


def change(model, files):
    """Writes text files, and merges each dict into its JSON file."""
    for name, contents in files.items():
        path = model / name
        path.parent.mkdir(exist_ok=True)
        if isinstance(contents, dict):
            contents = json.dumps(
                (json.loads(path.read_text()) if path.exists() else {}) | contents
            )
        path.write_text(contents)


def tokens_of(product, model, prompt, arguments=None, **settings):
    data = {
        "prompt_key": "prompt",
        "answer_key": "answer",
        "image_key": "images",
        "chat_template": "auto",
        "chat_template_kwargs": json.dumps(arguments or {}),
        "max_prompt_tokens": 1024,
        "overlong": "error",
        "date": datetime.now().isoformat(),
    } | settings
    columns = Columns(data, "none", reads_images=False)
    prompts = PromptSet(Tokenizer(model), data, columns, Limits(9999, 9999), None)
    prompts.read([product.write_rows("rows.jsonl", [{"prompt": prompt}])], print, trains=True)
    return prompts.get(0)["tokens"]


def expected_tokens(model, messages, arguments):
    arguments = {"add_generation_prompt": not arguments.get("continue_final_message")} | arguments
    tokenizer = AutoTokenizer.from_pretrained(model)
    return tokenizer.apply_chat_template(messages, **arguments)["input_ids"]


@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"add_generation_prompt": False},
        {"enable_thinking": False, "bos_token": "sum"},
        {"continue_final_message": True},
        {"continue_final_message": True, "chat_template": TURNS},
        {"continue_final_message": "thinking", "chat_template": TURNS},
        {"chat_template": "{{ tools | tojson }}{{ documents | tojson(indent=1) }}", "tools": TOOLS},
        {"chat_template": "{{ documents[0].text }}{{ tools }}", "documents": [{"text": "all"}]},
        {"chat_template": "{{ tokenize is defined }}", "tokenize": True, "padding": False},
    ],
    ids=lambda arguments: "+".join(arguments),
)
def test_each_argument_of_apply_chat_template_means_the_same(product, model, arguments):
    assert tokens_of(product, model, BEGUN, arguments) == expected_tokens(model, BEGUN, arguments)


NAMED = [{"name": name, "template": name + TURNS} for name in ("default", "tool_use", "rag")]
NEW = {"content": "<new>", "special": False, "normalized": False}
FILES = {
    "jinja": {"chat_template.jinja": TURNS},
    "named": {"tokenizer_config.json": {"chat_template": NAMED}},
    "folder": {
        "chat_template.jinja": TURNS,
        "additional_chat_templates/tool_use.jinja": "tools" + TURNS,
        "additional_chat_templates/rag.jinja": "rag" + TURNS,
    },
    "map": {"special_tokens_map.json": {"bos_token": "<|turn|>", "pad_token": {"content": "is"}}},
    "stale map": {
        "special_tokens_map.json": {"bos_token": "<|turn|>", "pad_token": "<|end|>"},
        "tokenizer_config.json": {"added_tokens_decoder": {"290": NEW}},
    },
    "added": {"added_tokens.json": {"<new>": 290}},
    "extra": {"tokenizer_config.json": {"extra_special_tokens": {"judge_token": "<new>"}}},
    "listed": {"tokenizer_config.json": {"additional_special_tokens": ["<new>"]}},
    "own": {"tokenizer_config.json": {"judge_token": "<|turn|>", "pad_token": "<new>"}},
    "split": {"tokenizer_config.json": {"split_special_tokens": True}},
}


@pytest.mark.parametrize("name", FILES)
def test_each_file_that_transformers_reads_means_the_same(product, model, name):
    change(model, FILES[name])
    ways = [{}, {"tools": TOOLS}, {"chat_template": TOKENS}]
    ways += [{"chat_template": "rag"}] if name in ("named", "folder") else []
    for arguments in ways:
        assert tokens_of(product, model, CHAT, arguments) == expected_tokens(model, CHAT, arguments)


@pytest.mark.parametrize("value", [True, False])
def test_the_flags_of_transformers_4_mean_what_they_do_in_5(product, model, value):
    flags = {"add_bos_token": value, "clean_up_tokenization_spaces": value}
    change(model, {"tokenizer_config.json": flags})
    theirs, text = AutoTokenizer.from_pretrained(model), "It is n't so , is it ?"
    tokens = tokens_of(product, model, text, chat_template="none")
    assert tokens == theirs(text)["input_ids"]
    assert Tokenizer(model).decode([tokens]) == [theirs.decode(tokens, skip_special_tokens=True)]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"chat_template": "tool_ues"}, "no chat template named 'tool_ues'"),
        ({"chat_template": "{% if %}"}, "line 1 of data.chat_template_kwargs.chat_template"),
        ({"max_length": 5, "truncation": True}, "data.max_prompt_tokens and data.overlong"),
        ({"continue_final_message": True, "add_generation_prompt": True}, "keep one"),
        ({"continue_final_message": "thinking"}, "has no thinking to continue"),
        ({"continue_final_message": True, "chat_template": "{{ 1 }}"}, "leaves out the last"),
    ],
)
def test_an_argument_that_cannot_be_followed_is_refused(product, model, arguments, message):
    with pytest.raises(InputError, match=message):
        tokens_of(product, model, CHAT, arguments)


def test_a_template_file_serves_a_model_without_one_and_gets_its_arguments_as_written(
    product, model
):
    change(model, {"tokenizer_config.json": {"chat_template": None}})
    data = product.write_rows("rows.jsonl", [{"prompt": CHAT}] * 3)
    job = [f"model={model}", f"data.train={data}", "steps=1"]
    assert "name a Jinja file in data.chat_template" in product.run(*job, status=2).stderr
    assert "there is no file" in product.run(*job, "data.chat_template=nome", status=2).stderr

    source = "{{ tools | tojson }}\n" + TURNS
    product.write("mine.jinja", "\ufeff" + source.replace("\n", "\r\n"))
    tools = f"data.chat_template_kwargs={json.dumps({'tools': TOOLS})}"
    product.run(*job, "data.chat_template=mine.jinja", tools)
    expected = expected_tokens(model, CHAT, {"chat_template": source, "tools": TOOLS})
    assert product.samples()[0]["prompt_ids"] == expected


@pytest.mark.parametrize("seed", range(10))
def test_a_truncated_chat_is_the_templates_rendering_of_its_end(product, model, seed):
    dice = random.Random(seed)
    system = {"role": "system", "content": "Count all"}
    turns = [
        {"role": ("user", "assistant")[i % 2], "content": "".join(dice.choices("~^é", k=size))}
        for i, size in enumerate([400, *dice.choices(range(1, 30), k=2 * dice.randint(0, 3))])
    ]
    limit = dice.randint(40, 200)
    tokens = tokens_of(
        product, model, [system, *turns], overlong="truncate", max_prompt_tokens=limit
    )

    ends = [
        [system, {"role": "user", "content": turn["content"][cut:]}, *turns[i + 1 :]]
        for i, turn in list(enumerate(turns))[::2]
        for cut in range(len(turn["content"]))
    ]
    tokenizer = AutoTokenizer.from_pretrained(model)
    rendered = tokenizer.apply_chat_template(ends, add_generation_prompt=True)["input_ids"]
    assert tokens == next(ids for ids in rendered if len(ids) <= limit)


def test_truncated_text_keeps_its_bos_and_a_system_message_is_never_cut(product, model):
    settings = {"overlong": "truncate", "max_prompt_tokens": 5}
    tokens = tokens_of(product, model, "^" * 9 + "~" * 4, chat_template="none", **settings)
    assert tokens == AutoTokenizer.from_pretrained(model)("~" * 4)["input_ids"]
    with pytest.raises(InputError, match=r"rows\.jsonl:1: even when truncated"):
        tokens_of(product, model, CHAT, **settings)


def test_a_later_system_message_outlasts_the_turns_before_it():
    rule = {"role": "system", "content": "Count all"}
    assert Truncation([*BEGUN, rule, *CHAT], []).shortest() == [rule, {**CHAT[0], "content": "?"}]


def test_no_cut_reaches_an_image():
    assert Truncation("abc<image>de", ["<image>"]).shortest() == "<image>de"
    shown = [*CHAT, {"role": "assistant", "content": "<image>"}, *CHAT]
    assert Truncation(shown, ["<image>"]).shortest() == [{**CHAT[0], "content": "?"}, *shown[1:]]


@pytest.mark.parametrize("overlong", ["error", "truncate"])
def test_a_row_of_megabytes_is_never_tokenized_whole(product, model, monkeypatch, overlong):
    sizes, encode = [], Tokenizer.encode

    def measured(tokenizer, text, templated):
        sizes.append(len(text))
        return encode(tokenizer, text, templated)

    monkeypatch.setattr(Tokenizer, "encode", measured)
    prompt = "~ " * 6_000_000
    if overlong == "error":
        with pytest.raises(InputError, match=r"rows\.jsonl:1: the prompt has over 2048 tokens"):
            tokens_of(product, model, prompt)
    else:
        assert 1020 < len(tokens_of(product, model, prompt, overlong=overlong)) <= 1024
    assert max(sizes) < 100_000
