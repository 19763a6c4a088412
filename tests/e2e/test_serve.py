"""`rankherd serve` and `rankherd chat`, held to transformers and used through real clients."""

import base64
import http.client
import json
import os
import random
import re
import shutil
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import urlsplit

import psutil
import pytest
import torch
from agent_jobs import AGENT, THREE_TIMES_FOUR, run_client, start_server
from peft import PeftModel
from pictures import draw_picture, encoded, process, processor_of
from product import (
    DEVICES,
    FIXTURES,
    PATIENCE,
    ROOT,
    TOKEN,
    cases,
    fetch,
    temporary_product,
    wait_for,
)
from replay import load_model
from transformers import PreTrainedTokenizerFast

QWEN3 = FIXTURES / "qwen3"
HELLO = [{"role": "user", "content": "Hello."}]
TOOL = {"type": "function", "function": {"name": "multiply", "description": "Multiplies. " * 20}}


def post(url, path="chat/completions", status=200, **body):
    code, text = fetch(f"{url}/{path}", method="POST", body=json.dumps(body))
    assert code == status, text
    return json.loads(text)


def open_stream(url, path="chat/completions", **body):
    """Returns the connection, and the stream's events as they come."""
    connection = http.client.HTTPConnection(urlsplit(url).netloc, timeout=PATIENCE)
    headers = {"Authorization": f"Bearer {TOKEN}"}
    connection.request("POST", f"/v1/{path}", json.dumps(body | {"stream": True}), headers)
    lines = (
        line.decode().removeprefix("data: ") for line in connection.getresponse() if line.strip()
    )
    return connection, map(json.loads, iter(lambda: next(lines).strip(), "[DONE]"))


def streamed_choices(url, path="chat/completions", **body):
    return [choice for event in open_stream(url, path, **body)[1] for choice in event["choices"]]


def greedy(model, tokens, count, **inputs):
    found = model.generate(torch.tensor([tokens]), do_sample=False, max_new_tokens=count, **inputs)
    return found[0, len(tokens) :].tolist()


def assert_is_greedy(url, model):
    body = {"prompt": [5, 6, 7, 8], "max_tokens": 12, "temperature": 0, "return_token_ids": True}
    assert post(url, "completions", **body)["choices"][0]["token_ids"] == greedy(
        model, [5, 6, 7, 8], 12
    )


@pytest.fixture(scope="module")
def agent():
    with temporary_product() as product:
        yield start_server(product)[1]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("layout", cases(["{tp: 2}", "{}", "{dp: 2, zero: 3}"], ["{tp: 2}"]))
def test_greedy_text_and_all_log_probs_are_those_of_transformers(product, layout, device):
    settings = [f"rollout.parallel={layout}", f"device={device}", "precision=fp32", "--share-gpus"]
    server, url = start_server(product, QWEN3, *settings)
    model, tokenizer = load_model(QWEN3), PreTrainedTokenizerFast.from_pretrained(QWEN3)
    prompt = tokenizer.apply_chat_template(HELLO, add_generation_prompt=True)["input_ids"]
    tokens = greedy(model, prompt, 20)
    reply = post(url, messages=HELLO, temperature=0, max_tokens=20, return_token_ids=True)
    assert (reply["prompt_token_ids"], reply["choices"][0]["token_ids"]) == (prompt, tokens)
    assert reply["choices"][0]["message"]["content"] == tokenizer.decode(
        tokens, skip_special_tokens=True
    )

    # The prompts are scored whole, although they share their start and others run beside them.
    prompts = [prompt * 9, prompt * 9 + [7], [5]]
    body = {
        "echo": True,
        "logprobs": 3,
        "max_tokens": 6,
        "temperature": 0.5,
        "return_token_ids": True,
    }
    with ThreadPoolExecutor() as pool:
        other = pool.submit(assert_is_greedy, url, model)
        choices = post(url, "completions", prompt=prompts, **body)["choices"]
    other.result()
    for given, choice in zip(prompts, choices, strict=True):
        whole, found = given + choice["token_ids"], choice["logprobs"]
        table = model(torch.tensor([whole])).logits[0, :-1].log_softmax(-1)
        assert found["token_logprobs"][0] is None
        expected = table[range(len(table)), whole[1:]].tolist()
        assert found["token_logprobs"][1:] == pytest.approx(expected, abs=1e-4)
        best = [max(top.values()) for top in found["top_logprobs"][1:]]
        assert best == pytest.approx(table.amax(1).tolist(), abs=1e-4)
    server.send_signal(signal.SIGINT)
    product.finish(server)
    wait_for(lambda: not product.processes())


def test_a_stream_adds_up_to_the_whole_answer_for_random_requests(agent):
    chance = random.Random(0)
    for seed in range(30):
        body = {"seed": seed, "n": 2, "max_tokens": chance.randint(1, 40), "return_token_ids": True}
        body |= {
            "temperature": chance.choice([1, 4]),
            "stop": chance.sample(["e", "ll", "é", 'a"', "p"], 2),
        }
        question = chance.choice(["Hello.", "Mumble.", THREE_TIMES_FOUR])
        body |= {"messages": [{"role": "user", "content": question}], "logprobs": True}
        body |= chance.choice([{}, {"tools": [TOOL], "stop": None}])
        pieces = streamed_choices(agent, **body)
        for whole in post(agent, **body)["choices"]:
            own = [piece for piece in pieces if piece["index"] == whole["index"]]
            text = "".join(piece["delta"]["content"] or "" for piece in own)
            assert text == (whole["message"]["content"] or "")
            assert not any(stop in text for stop in body["stop"] or [])
            assert [token for piece in own for token in piece["token_ids"]] == whole["token_ids"]
            assert sum(len(piece["logprobs"]["content"]) for piece in own) == len(
                whole["token_ids"]
            )
            assert [piece["finish_reason"] for piece in own] == [None] * (len(own) - 1) + [
                whole["finish_reason"]
            ]


def test_seeds_tool_choices_and_bad_requests(agent):
    def texts(**body):
        body |= {"ignore_eos": True}
        return [
            c["text"]
            for c in post(agent, "completions", prompt="a", temperature=5, n=3, **body)["choices"]
        ]

    assert len({*texts(seed=1), *texts(seed=1), *texts(seed=2), *texts(), *texts()}) == 12
    question = {
        "messages": [{"role": "user", "content": THREE_TIMES_FOUR}],
        "tools": [TOOL],
        "temperature": 0,
    }
    for choice, reason in [("auto", "tool_calls"), ("none", "stop")]:
        assert post(agent, **question, tool_choice=choice)["choices"][0]["finish_reason"] == reason
    forced = post(agent, messages=HELLO, tools=[TOOL], tool_choice=TOOL, max_tokens=1)["choices"][0]
    assert forced["message"]["content"].startswith('<tool_call>\n{"name": "multiply", "arguments":')

    image = {"type": "image_url", "image_url": {"url": "/etc/passwd"}}
    for body, param, words in [
        ({"messages": []}, "messages", "at least 1"),
        ({"messages": [{"role": "robot"}]}, "messages.0.role", "'user'"),
        ({"messages": HELLO, "temperature": -1}, "temperature", "greater than"),
        ({"messages": HELLO, "n": 1000}, "n", "128"),
        ({"messages": HELLO, "presence_penalty": 1}, "presence_penalty", "not supported"),
        ({"messages": HELLO, "max_tokens": 5000}, None, "context length of 2048"),
        (
            {"messages": [{"role": "user", "content": "a b " * 3000}]},
            None,
            "a prompt may have 2047",
        ),
        ({"messages": [{"role": "user", "content": "a b " * 3_000_000}]}, None, "far longer"),
        ({"messages": [{"role": "user", "content": [image]}]}, "messages", "only text"),
        ({"prompt": [1, 99999]}, None, "below 444"),
        ({"prompt": ""}, None, "must have tokens"),
        ({"prompt": "a", "stop_token_ids": [1]}, "stop_token_ids", "not supported"),
        ({"messages": HELLO * 20_000}, "messages", "at most 16384"),
    ]:
        error = post(agent, "completions" if "prompt" in body else "chat/completions", 400, **body)[
            "error"
        ]
        assert (error["type"], error["param"]) == ("invalid_request_error", param)
        assert words in error["message"]
    for body in [
        "",
        "{",
        "[" * 100_000,
        b"\xff",
        '{"prompt": "\\ud800"}',
        '{"prompt": "a", "top_p": NaN}',
    ]:
        assert fetch(f"{agent}/completions", method="POST", body=body)[0] == 400
    for path, key, status in [("models", None, 401), ("models", "no", 401), ("absent", TOKEN, 404)]:
        code, text = fetch(f"{agent}/{path}", key)
        assert (code, list(json.loads(text)["error"])) == (
            status,
            ["message", "type", "param", "code"],
        )
    # The answer comes although none of the body is sent.
    connection = http.client.HTTPConnection(urlsplit(agent).netloc, timeout=PATIENCE)
    headers = {"Authorization": f"Bearer {TOKEN}", "Content-Length": str(1 << 30)}
    connection.request("POST", "/v1/completions", headers=headers)
    assert connection.getresponse().status == 413


def test_a_body_of_many_wrong_values_takes_little_memory(product):
    _, url = start_server(product)
    post(url, "completions", 400, prompt=[1.5] * 1_000_000)
    post(url, "completions", 413, prompt=[1] * 10_000_000)
    post(url, status=400, messages=[{"role": "user", "content": [{}] * 500_000}])
    (host,) = psutil.Process(product.pid_of("conversation")).children()
    peak = re.search(r"VmHWM:\s*(\d+) kB", Path(f"/proc/{host.pid}/status").read_text())
    assert int(peak[1]) < 400_000


def test_the_text_ends_before_the_first_stop_string_within_a_token(agent):
    body = {"messages": [{"role": "user", "content": THREE_TIMES_FOUR}], "tools": [TOOL]}
    body |= {"tool_choice": "none", "temperature": 0, "logprobs": True}
    whole = post(agent, **body)["choices"][0]
    text = whole["message"]["content"]
    assert any(entry["token"].count("l") > 1 for entry in whole["logprobs"]["content"][:1])
    for stops in (["l"], ["l", "t"]):
        found = post(agent, **body, stop=stops)["choices"][0]["message"]["content"]
        assert found == text[: min(map(text.index, stops))]


def test_a_tokenizers_own_parser_reads_streamed_and_demanded_calls(product):
    model = shutil.copytree(AGENT, product.folder / "declared")
    call = {"x-parser": "json", "type": "object", "additionalProperties": True}
    calls = {"x-regex-iterator": "<tool_call>(.*?)</tool_call>", "type": "array", "items": call}
    schema = {"type": "object", "properties": {"tool_calls": calls}}
    config = json.loads((model / "tokenizer_config.json").read_text())
    (model / "tokenizer_config.json").write_text(json.dumps(config | {"response_schema": schema}))
    _, url = start_server(product, model)
    body = {"tools": [TOOL], "temperature": 0}
    for choice in ("auto", TOOL):
        question = [{"role": "user", "content": THREE_TIMES_FOUR}]
        message = post(url, messages=question, **body, tool_choice=choice)["choices"][0]["message"]
        assert json.loads(message["tool_calls"][0]["function"]["arguments"]) == {"a": 3, "b": 4}
    pieces = streamed_choices(url, messages=HELLO, **body, ignore_eos=True, max_tokens=500)
    assert any(piece["delta"]["content"] for piece in pieces[:-1])


@pytest.mark.slow
def test_openais_client_and_its_agents_work(isolated):
    _, url = start_server(isolated, AGENT, "name=tiny", "rollout.top_k=1")
    assert run_client(isolated, "openai_client.py", url) == {
        "model": "tiny",
        "calls": [[["look_up", {"key": "a"}], ["look_up", {"key": "b"}]]] * 2,
        "text": 5,
        "agent": 12 + len("It is 12."),
        "key": ["AuthenticationError", "invalid_api_key", None],
        "n": ["BadRequestError", None, "n"],
    }


@pytest.mark.full
def test_lm_eval_scores_and_generates_as_transformers_does(isolated):
    script = f'root={ROOT}; . "$root/tools/environment.sh"; ensure_environment lm-eval'
    prefix = subprocess.check_output(["bash", "-c", script], text=True).strip()
    _, url = start_server(isolated, QWEN3)
    found = run_client(isolated, "lm_eval_client.py", url, QWEN3, python=f"{prefix}/bin/python")
    model, tokenizer = load_model(QWEN3), PreTrainedTokenizerFast.from_pretrained(QWEN3)
    assert len(found["scored"]) == 4 and len(found["generated"]) == 2
    for context, continuation, logprob in found["scored"]:
        start, whole = len(tokenizer.encode(context)), tokenizer.encode(context + continuation)
        table = model(torch.tensor([whole])).logits[0, :-1].log_softmax(-1)
        assert logprob == pytest.approx(
            table[range(len(table)), whole[1:]][start - 1 :].sum().item(), abs=1e-3
        )
    for context, text in found["generated"]:
        assert text == tokenizer.decode(
            greedy(model, tokenizer.encode(context), 8), skip_special_tokens=True
        )


@pytest.mark.slow
def test_a_stream_survives_lost_ranks_and_a_client_that_leaves_frees_its_pages(product):
    model = shutil.copytree(AGENT, product.folder / "long")
    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 1_000_000}))
    _, url = start_server(product, model)
    body = {"prompt": "Hello.", "seed": 1, "ignore_eos": True, "return_token_ids": True}
    expected = post(url, "completions", **body, max_tokens=4000)["choices"][0]["token_ids"]
    _, events = open_stream(url, "completions", **body, max_tokens=900_000)
    tokens, drivers = [], set()
    for count in (1, 2000):
        while len(tokens) < count:
            tokens += next(events)["choices"][0]["token_ids"]
        os.kill(product.pid_of("rollout"), signal.SIGKILL)
        wait_for(lambda: len(product.status()["jobs"][0]["incidents"]) > len(drivers))
        post(url, "completions", prompt="a", max_tokens=1)
        drivers.add(product.pid_of("driver"))
    while len(tokens) < len(expected):
        tokens += next(events)["choices"][0]["token_ids"]
    assert tokens[: len(expected)] == expected

    del events, _
    worker = psutil.Process(product.pid_of("rollout"))
    wait_for(lambda: worker.cpu_percent(0.3) < 2)


@pytest.mark.slow
def test_a_run_its_checkpoint_and_its_adapter_are_served(product):
    product.run(
        "policy.lora={}", "optimizer.lr=0.05", "checkpoint.every=2", "data.system_prompt=Rhyme."
    )
    final = load_model(product.out / "model")
    _, url = start_server(product, product.out)
    assert_is_greedy(url, final)
    tokens = post(url, messages=HELLO, max_tokens=1, return_token_ids=True)["prompt_token_ids"]
    assert "Rhyme." in PreTrainedTokenizerFast.from_pretrained(FIXTURES / "llama").decode(tokens)
    adapted = PeftModel.from_pretrained(load_model(FIXTURES / "llama"), product.out / "adapter")
    assert greedy(final, [5, 6, 7, 8], 12) != greedy(
        load_model(FIXTURES / "llama"), [5, 6, 7, 8], 12
    )
    assert_is_greedy(start_server(product, product.out / "adapter")[1], adapted.get_base_model())
    shutil.rmtree(product.out / "model")
    own = product.start("serve", product.out, "--listen=:0", "device=cpu")
    assert "checkpoints/step-3" in own.stderr.readline()
    url = next(line for line in own.stdout if line.startswith("serving")).split()[3].rstrip(",")
    assert_is_greedy(url, final)


def test_an_image_gives_the_answer_of_transformers(product):
    model, picture = FIXTURES / "qwen3_vl", draw_picture(0, 50, 30)
    _, url = start_server(product, model)
    inputs = dict(process(processor_of(model), ["Is", picture, "red?"]))
    prompt = inputs.pop("input_ids")[0].tolist()

    def ask(source, status):
        image = {"type": "image_url", "image_url": {"url": source}}
        content = [{"type": "text", "text": "Is"}, image, {"type": "text", "text": "red?"}]
        body = {"temperature": 0, "max_tokens": 6, "return_token_ids": True}
        return post(url, status=status, messages=[{"role": "user", "content": content}], **body)

    reply = ask("data:image/png;base64," + base64.b64encode(encoded(picture)).decode(), 200)
    assert reply["prompt_token_ids"] == prompt
    assert reply["choices"][0]["token_ids"] == greedy(load_model(model), prompt, 6, **inputs)
    for source in (product.write("own.png", encoded(picture)), f"{url}/models"):
        assert "must be a data: URL" in ask(str(source), 400)["error"]["message"]


def test_chat_keeps_the_conversation_until_it_is_cleared(product):
    own = product.start("chat", AGENT, "device=cpu", "rollout.top_k=1", stdin=subprocess.PIPE)
    replies, errors = own.communicate("Hello.\nBye.\n/clear\nHello.\n", timeout=PATIENCE)
    assert own.returncode == 0, errors
    greetings, farewells = ("Hello, multiply.", "Hi, function."), ("Goodbye.", "Later.")
    for reply, known in zip(replies.splitlines(), (greetings, farewells, greetings), strict=True):
        assert reply in known
    wait_for(lambda: not product.processes())


def test_a_server_that_cannot_start_says_why(product, agent):
    for arguments, words in [
        ([AGENT, "--listen=0.0.0.0:0"], "--insecure"),
        ([AGENT, "optimizer.lr=1"], "the keys for serving are"),
        ([product.folder], "config.json"),
        ([AGENT, "device=cpu", f"--listen={urlsplit(agent).netloc}"], "cannot listen on"),
    ]:
        assert words in product.call("serve", *arguments, status=2).stderr
