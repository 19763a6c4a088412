"""Agent programs for the model in tests/fixtures/agent. Most use only the standard library."""

import json
import os
import time
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor

KEYS = []
HELLO = [{"role": "user", "content": "Hello."}]


def send(base_url, api_key, path="chat/completions", **body):
    headers = {"Authorization": f"Bearer {api_key}"}
    request = urllib.request.Request(f"{base_url}/{path}", json.dumps(body).encode(), headers)
    return urllib.request.urlopen(request)


def post(*arguments, **body):
    with send(*arguments, **body) as response:
        return json.load(response)["choices"][0]


def say(base_url, api_key, messages, text):
    messages.append({"role": "user", "content": text})
    messages.append(post(base_url, api_key, messages=messages)["message"])
    return messages[-1]["content"]


def converse(row, base_url, api_key):
    messages = []
    return sum(len(say(base_url, api_key, messages, text)) for text in (row["prompt"], "Bye."))


def forget(row, base_url, api_key):
    return sum(len(say(base_url, api_key, [], row["prompt"])) for _ in range(2))


def continue_text(row, base_url, api_key):
    text = "<|im_start|>system\nBe brief.<|im_end|>\n"
    for question in (row["prompt"], "Bye."):
        text += f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n"
        text += post(base_url, api_key, "completions", prompt=text, max_tokens=50)["text"]
        text += "<|im_end|>\n"
    return len(text)


def never_stop(row, base_url, api_key):
    while True:
        say(base_url, api_key, [], row["prompt"])


def stop_when_told(row, base_url, api_key):
    turns = 0
    while say(base_url, api_key, [], row["prompt"]):
        turns += 1
    return turns


def borrow_a_key(row, base_url, api_key):
    """Returns the number of earlier episodes' keys, all of which must have stopped working."""
    for key in [*KEYS, "a-token-for-tests"]:
        try:
            say(base_url, key, [], row["prompt"])
        except urllib.error.HTTPError as error:
            assert error.code == 401
        else:
            raise AssertionError("the key works")
    say(base_url, api_key, [], row["prompt"])
    KEYS.append(api_key)
    return len(KEYS) - 1


def hang(row, base_url, api_key):
    say(base_url, api_key, [], row["prompt"])
    time.sleep(1000)


def fail(row, base_url, api_key):
    say(base_url, api_key, [], row["prompt"])
    return row["absent"]


def leave_a_stream_unread(row, base_url, api_key):
    with send(base_url, api_key, messages=HELLO, stream=True, ignore_eos=True, top_logprobs=20):
        time.sleep(1000)


def crash_when_cut_off(row, base_url, api_key):
    post(base_url, api_key, messages=HELLO, ignore_eos=True)
    os._exit(3)


def do_as_the_row_says(row, base_url, api_key):
    def ask(**body):
        return post(base_url, api_key, **{"messages": HELLO, "ignore_eos": True} | body)

    def complete(prompt, **body):
        return post(base_url, api_key, "completions", prompt=prompt, **body)

    match row["prompt"]:
        case "many":
            ask(n=8)
        case "at once":
            with ThreadPoolExecutor() as pool:
                list(pool.map(lambda _: ask(max_tokens=80), range(3)))
        case "score":
            ask(max_tokens=3)
            complete("It is 12", max_tokens=0, echo=True, logprobs=1)
        case "close":
            with send(base_url, api_key, messages=HELLO, stream=True, ignore_eos=True) as stream:
                stream.readline()
        case "long history":
            ask(messages=[{"role": "user", "content": "a"}], max_tokens=2)
            ask(messages=[{"role": "user", "content": "q " * 80}])
        case "bad token":
            own = complete([5, 6], max_tokens=3, return_token_ids=True, ignore_eos=True)
            try:
                complete([5, 6, *own["token_ids"], 1 << 40])
            except urllib.error.HTTPError as error:
                return error.code
    return 0.12345678


def ask_nothing(row, base_url, api_key):
    return 1


async def use_openai_agents(row, base_url, api_key):
    import agents
    import openai

    agents.set_tracing_disabled(True)

    @agents.function_tool
    def multiply(a: int, b: int) -> int:
        """Multiplies."""
        return a * b

    async with openai.AsyncOpenAI(base_url=base_url, api_key=api_key, max_retries=0) as client:
        model = agents.OpenAIChatCompletionsModel("any", client)
        agent = agents.Agent("calculator", instructions="Be brief.", model=model, tools=[multiply])
        result = agents.Runner.run_streamed(agent, row["prompt"])
        async for _ in result.stream_events():
            pass
    outputs = [item.output for item in result.new_items if item.type == "tool_call_output_item"]
    return sum(outputs) + len(result.final_output)
