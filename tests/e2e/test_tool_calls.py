"""The ways of writing a tool call in which a string has no quotes."""

import pytest
from product import FIXTURES

from rankherd._conversations.tool_calls import parser_for
from rankherd._data.tokenizer import Tokenizer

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
