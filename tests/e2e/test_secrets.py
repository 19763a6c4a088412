"""Secrets stay out of all that is stored or served, and a job's text stays text."""

import re

from product import TOKEN, Cluster, fetch

JUDGE = """
import os, sys

print("environment:", dict(os.environ))

def score(completions, api_key, **_):
    assert api_key.endswith("-0002")
    assert "RANKHERD_TOKEN" not in os.environ
    for letter in os.environ["JUDGE_KEY"]:
        sys.stdout.write(letter)
    raise ValueError(f"refused {os.environ['JUDGE_KEY'][:-2]!r} and {api_key}")
"""
NOISY = r"""
import sys

def score(completions, **_):
    print("\x1b]0;title\x07 \u009b31m \u202e")
    sys.stdout.buffer.write(b"\x9b2J\n")
    raise ValueError("\x1b[2J \u009b2J\nWORKER_CRASHED: forged")
"""


def test_a_secret_that_a_reward_prints_or_quotes_is_in_no_file_and_no_answer(product):
    product.env["INHERITED_API_KEY"] = "from-the-agent-0005"
    cluster = Cluster(product)
    product.env["JUDGE_KEY"] = "forwarded-value-0001"
    reward = product.python_reward(JUDGE, "kwargs: {api_key: in-the-kwargs-0002}")
    env = "env={JUDGE_KEY: null, OPENAI_APIKEY: literal-key-0003, PGPASSWORD: pass0004}"
    job = cluster.submit(reward, env)
    error = cluster.await_end(job)["error"]
    assert (
        "refused '[secret JUDGE_KEY]' and [secret RANKHERD_REWARD_0_KWARGS_API_KEY]"
        in error["summary"]
    )
    routes = ["status", f"jobs/{job}", f"jobs/{job}/log?actor=reward/0"]
    served = [fetch(f"{cluster.dashboard}/api/{route}")[1] for route in routes]
    assert "'PGPASSWORD': '[secret PGPASSWORD]'" in served[-1]
    stored = [
        path.read_text(errors="replace") for path in product.folder.rglob("*") if path.is_file()
    ]
    for secret in (
        "forwarded-value",
        "in-the-kwargs",
        "literal-key-0003",
        "pass0004",
        "from-the-agent",
        TOKEN,
    ):
        assert not any(secret in text for text in served + stored), secret


def test_a_secret_is_in_no_copy_of_a_file_and_in_no_metrics_name(product):
    product.env["JUDGE"] = "forwarded-value-0001"
    product.write("dot.env", "JUDGE=forwarded-value-0001")
    source = """
import os, pathlib
def score(*_):
    assert pathlib.Path(__file__).with_name("dot.env").exists()
    return {"score": 1, os.environ["JUDGE"]: 1}
"""
    product.start_endless_run(product.python_reward(source), "env.JUDGE=null", "files=[dot.env]")
    for process in product.processes():
        process.suspend()
    files = [path for path in product.out.rglob("*") if path.is_file()]
    assert [path for path in files if b"forwarded-value" in path.read_bytes()] == []
    assert "rewards/score/[secret JUDGE]/mean" in product.metrics()[0]


def test_control_characters_and_newlines_are_shown_as_text(cluster, product):
    job = cluster.submit(product.python_reward(NOISY), r'name="a\e[2J\x9b\nb"')
    cluster.await_end(job)
    for command in (
        ["status"],
        ["status", job],
        ["logs", job],
        ["explain", job],
        ["explain", product.out],
        ["status", "--json"],
    ):
        shown = product.call(*command).stdout
        assert not re.search(
            "[\x00-\x08\x0b-\x1f\x7f-\x9f\u202e]|^WORKER_CRASHED|^b", shown, re.MULTILINE
        ), command
    assert r"a\x1b[2J" in product.call("status").stdout
