"""The ways of writing a tool call that the model in tests/fixtures/agent has not learnt."""

import json
import random
from datetime import datetime
from itertools import pairwise

import pytest
import torch
from agent_jobs import THREE_TIMES_FOUR, start_server, write_agent_job, write_multiply
from product import FIXTURES, fetch
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from rankherd._conversations.call_formats import format_of
from rankherd._conversations.parser_choice import parser_for
from rankherd._data.chat_template import ChatTemplate
from rankherd._data.tokenizer import Tokenizer
from rankherd._hosts.channel import InputError

PROPERTIES = {
    "code": {"type": "string"},
    "limit": {"type": "integer"},
    "quiet": {"type": "boolean"},
}
TOOLS = [
    {"type": "function", "function": {"name": "run", "parameters": {"properties": PROPERTIES}}}
]
FORMS = {
    "qwen3.5": ("\n<function={}>\n{}</function>\n", "<parameter={}>\n{}\n</parameter>\n"),
    "glm-4.5": ("{}\n{}", "<arg_key>{}</arg_key>\n<arg_value>{}</arg_value>\n"),
}


@pytest.mark.parametrize("form", FORMS)
def test_the_parser_follows_from_the_template_and_the_types_from_the_schema(form):
    def write(call):
        whole, pair = FORMS[form]
        pairs = "".join(pair.format(*item) for item in call["arguments"].items())
        return f"<tool_call>{whole.format(call['name'], pairs)}</tool_call>"

    folder = FIXTURES / "glm4_moe"
    parser = parser_for(
        folder,
        Tokenizer(folder),
        lambda messages, _: write(messages[1]["tool_calls"][0]["function"]),
    )
    calls = [
        {"name": "run", "arguments": {"code": "12", "limit": 12, "quiet": True}},
        {"name": "run", "arguments": {"code": "if a < b:\n  print('<b>')"}},
        {"name": "stop", "arguments": {}},
    ]
    text = "Let me see.\n" + "\n".join(map(write, calls))
    message = parser.parse(text, TOOLS, [], [])
    assert message["content"] == "Let me see."
    assert [call["function"] for call in message["tool_calls"]] == calls
    assert parser.parse(text[:-5], TOOLS, [], []) == {"role": "assistant", "content": text[:-5]}


def as_python(calls):
    lines = (
        f"{call['name']}({', '.join(f'{k}={json.dumps(v)}' for k, v in call['arguments'].items())})"
        for call in calls
    )
    return "<function_calls>" + "\n".join(lines) + "</function_calls>"


def with_markers(calls, own_id=""):
    return "".join(
        f"[TOOL_CALLS]{call['name']}{own_id}[ARGS]{json.dumps(call['arguments'])}" for call in calls
    )


WRITERS = {
    "olmo3": as_python,
    "mistral_7b": lambda calls: "[TOOL_CALLS] " + json.dumps(calls),
    "mistral_nemo": lambda calls: "[TOOL_CALLS]" + json.dumps(calls),
    "mistral_small": lambda calls: with_markers(calls, "[CALL_ID]abcDEF123"),
    "mistral_medium": with_markers,
}
AWKWARD = ["</function_calls>", "[TOOL_CALLS]x[ARGS]{}", "a\n'b' \"c\" \\", "é😀", -1.5, None, True]


def parser_of(form):
    return format_of(lambda messages, _: WRITERS[form]([messages[1]["tool_calls"][0]["function"]]))


@pytest.mark.parametrize("form", WRITERS)
def test_random_calls_are_read_back_and_a_cut_one_is_plain_text(form):
    dice, parser = random.Random(0), parser_of(form)
    for _ in range(50):
        values = [*AWKWARD, dice.sample(AWKWARD, 2), {"inner": dice.choice(AWKWARD)}]
        calls = [
            {"name": "run", "arguments": dict(zip("xyz", dice.sample(values, count), strict=False))}
            for count in dice.choices(range(4), k=dice.randint(1, 3))
        ]
        written = WRITERS[form](calls)
        assert written.startswith(parser.opening("run"))
        text = "Let me see." + written
        message = parser.parse(text, TOOLS, [], [])
        assert message["content"] == "Let me see."
        assert [call["function"] for call in message["tool_calls"]] == calls
        assert parser.parse(text[:-1], TOOLS, [], []) == {"role": "assistant", "content": text[:-1]}
        assert parser.settled(text[: dice.randint(11, len(text))]) == 11


@pytest.mark.parametrize(
    ("line", "arguments"),
    [
        ("run(a='b', c=(True, None))", {"a": "b", "c": [True, None]}),
        ("get-weather(from='a, b)', max-results = 1,)", {"from": "a, b)", "max-results": 1}),
        ("run(a='''it's\n(''')", {"a": "it's\n("}),
        ("run(1)", None),
        ("run(a=1) and more", None),
        pytest.param("run(a=" + "9" * 400 + "+1j)", None, id="overflowing"),
        ("run(**{'a': 1})", None),
        ("run(a=exit())", None),
        ("run(a={1})", None),
        ("run(a=1e999)", None),
        pytest.param("run(a=" + "-" * 100000 + "1)", None, id="nested"),
    ],
)
def test_a_call_in_python_may_have_only_named_literals(line, arguments):
    message = parser_of("olmo3").parse(f"<function_calls>{line}</function_calls>", TOOLS, [], [])
    calls = [call["function"]["arguments"] for call in message.get("tool_calls", [])]
    assert calls == ([arguments] if arguments else [])


DESCRIBING = """Answer with <tool_call>{"name": NAME, "arguments": JSON}</tool_call>.
{%- for message in messages %}|{{ message.content }}{% endfor %}"""


def test_the_calls_that_a_template_only_describes_are_written_into_the_content(tmp_path):
    (file := tmp_path / "t.jinja").write_text(DESCRIBING)
    template = ChatTemplate(Tokenizer(FIXTURES / "agent"), file, {}, datetime(2025, 1, 1))
    written = '<tool_call>\n{"name": "run", "arguments": {"limit": 1}}\n</tool_call>'
    parsed = format_of(lambda messages, _: template.render(messages)).parse(written, TOOLS, [], [])
    flat = {"name": "run", "arguments": {"limit": 1}}
    assert parsed["tool_calls"][0]["function"] == flat
    for message in [
        parsed,
        parsed | {"content": written},
        parsed | {"content": None, "tool_calls": [flat]},
        parsed | {"tool_calls": [{"function": flat | {"arguments": '{"limit":1}'}}]},
    ]:
        assert template.render_at("row 1", [message]).partition("|")[2] == written
    with pytest.raises(InputError, match="row 1"):
        template.render_at("row 1", [parsed | {"tool_calls": [{}]}])


def test_the_calls_of_one_reply_of_mistral_have_different_ids():
    text = "\n".join(["[TOOL_CALLS]run[CALL_ID]abcDEF123[ARGS]{}"] * 3)
    calls = parser_of("mistral_small").parse(text, TOOLS, [], [])["tool_calls"]
    assert calls[0]["id"] == "abcDEF123"
    assert len({call["id"] for call in calls}) == 3


# Like Mistral's templates, this one refuses a call or a result without an id of nine characters.
STRICT_TEMPLATE = """
{%- macro checked(id) %}{{ id if id | length == 9 else raise_exception("a bad id") }}{% endmacro %}
{%- for message in messages %}
  {%- if message.role == "user" %}[INST]{{ message.content }}[/INST]
  {%- elif message.role == "tool" %}{{ checked(message.tool_call_id) }}={{ message.content }}[/INST]
  {%- else %}{{ message.content }}
    {%- for call in message.tool_calls %}{% set _ = checked(call.id) -%}
      [TOOL_CALLS]{{ call.function.name }}[ARGS]{{ call.function.arguments | tojson }}
    {%- endfor %}<|im_end|>
  {%- endif %}
{%- endfor %}"""
ENDLESS_CALL = ["[/INST]", "[TOOL_CALLS]", "multiply", "[ARGS]", '{"a": 3, "b": 4}', "<|im_end|>"]


@pytest.fixture
def caller(product):
    """The folder of a model that follows each token of ENDLESS_CALL with the next."""
    folder = product.folder / "caller"
    tokenizer = PreTrainedTokenizerFast.from_pretrained(FIXTURES / "agent")
    tokenizer.add_tokens(["[/INST]", "[TOOL_CALLS]", "[ARGS]"], special_tokens=True)
    tokenizer.add_tokens(ENDLESS_CALL[2::2])
    tokenizer.chat_template = STRICT_TEMPLATE
    tokenizer.save_pretrained(folder)
    config = AutoConfig.from_pretrained(
        FIXTURES / "agent", vocab_size=len(tokenizer), tie_word_embeddings=False
    )
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32).requires_grad_(False)
    for name, weight in model.named_parameters():
        weight.fill_("norm" in name)
    for axis, (token, then) in enumerate(pairwise(tokenizer.convert_tokens_to_ids(ENDLESS_CALL))):
        model.model.embed_tokens.weight[token, axis] = 1
        model.lm_head.weight[then, axis] = 10
    model.save_pretrained(folder)
    return folder


def test_an_episode_gives_each_of_mistrals_calls_an_id_that_its_result_repeats(product, caller):
    episode = write_multiply(product, "pass") | {"max_turns": 3}
    write_agent_job(product, [THREE_TIMES_FOUR], episode, model=str(caller))
    product.run("data.chat_template=auto")
    sample = product.samples()[0]
    calls = [call for message in sample["messages"] for call in message.get("tool_calls", [])]
    ids = [call["id"] for call in calls]
    assert len(set(ids)) == 3
    call = "".join(ENDLESS_CALL[1:])
    assert PreTrainedTokenizerFast.from_pretrained(caller).decode(sample["response_ids"]) == (
        f"{call}{ids[0]}=12[/INST]{call}{ids[1]}=12[/INST]{call}"
    )


def test_a_client_can_send_back_a_call_that_a_server_of_mistral_has_made(product, caller):
    _, url = start_server(product, caller)
    messages = [{"role": "user", "content": THREE_TIMES_FOUR}]
    for _ in range(2):
        body = json.dumps({"model": "caller", "messages": messages, "tools": TOOLS})
        status, answer = fetch(f"{url}/chat/completions", method="POST", body=body)
        assert status == 200, answer
        message = json.loads(answer)["choices"][0]["message"]
        (call,) = message["tool_calls"]
        assert call["function"] == {"name": "multiply", "arguments": '{"a": 3, "b": 4}'}
        messages += [message, {"role": "tool", "tool_call_id": call["id"], "content": "12"}]
