"""Uses a server through OpenAI's own packages, and prints what it finds: openai_client.py URL."""

import asyncio
import json
import os
import sys

import openai
from programs import use_openai_agents

url, key = sys.argv[1], os.environ["OPENAI_API_KEY"]
client = openai.OpenAI(base_url=url, api_key=key, max_retries=0)
(model,) = client.models.list()
question = {"model": model.id, "messages": [{"role": "user", "content": "Look up both."}]}
tool = {"type": "function", "function": {"name": "look_up", "description": "Looks up. " * 20}}
whole = client.chat.completions.create(**question, tools=[tool], temperature=0, logprobs=True)
with client.chat.completions.stream(**question, tools=[tool], temperature=0) as stream:
    streamed = stream.get_final_completion()
found = {
    "model": model.id,
    "calls": [
        [[c.function.name, json.loads(c.function.arguments)] for c in one.message.tool_calls]
        for one in (whole.choices[0], streamed.choices[0])
    ],
    "text": client.completions.create(
        model=model.id, prompt="Hello.", max_tokens=3, extra_body={"ignore_eos": True}
    ).usage.total_tokens,
    "agent": asyncio.run(use_openai_agents({"prompt": "What is 3 times 4?"}, url, key)),
}
for name, own, options in [("key", client.with_options(api_key="no"), {}), ("n", client, {"n": 0})]:
    try:
        own.chat.completions.create(**question, **options)
    except openai.APIStatusError as error:
        found[name] = [type(error).__name__, error.code, error.param]
print(json.dumps(found))
