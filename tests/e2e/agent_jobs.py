"""Writes jobs for the model in tests/fixtures/agent, which follows tests/oracle/make_agent.py."""

import json
import sys
import textwrap

from product import FIXTURES, ROOT, TINY_JOB, TOKEN

AGENT = FIXTURES / "agent"
TOOLS = ROOT / "tests/e2e/agents/tools.py"
USUAL_TOOLS = [f"{TOOLS}:{name}" for name in ("multiply", "divide", "look_up")]
TRL_EPISODES = json.loads((AGENT / "expected.json").read_text())["episodes"]
THREE_TIMES_FOUR = "What is 3 times 4?"
LENGTH_REWARD = """
def score(completions, **_):
    return [len(c[-1]["content"]) + c[-1]["content"].count("3") for c in completions]
"""


def write_agent_job(product, questions, episode, kind="qwen2.5", reward=LENGTH_REWARD, **keys):
    """Replaces the product's job by one step on all of `questions`, which may be whole rows."""
    rows = [{"prompt": one} if isinstance(one, str) else one for one in questions]
    job = TINY_JOB | {
        "model": str(AGENT),
        "steps": 1,
        "data": {
            "train": str(product.write_rows("rows.jsonl", rows)),
            "prompts_per_step": len(rows),
            "chat_template": str(AGENT / f"templates/{kind}.jinja"),
            "shuffle": False,
        },
        "episode": episode,
        "reward": reward and [{"python": f"{product.write('reward.py', reward)}:score"}],
        "grpo": {"samples_per_prompt": 4, "kl_coef": 0.1},
        "optimizer": {"lr": 1e-5},
        # The filter keeps the model to its scripts.
        "rollout": {"max_new_tokens": 200, "min_p": 0.2},
        "checkpoint": {"every": 0},
        "log": {"samples": True, "gradients": True},
    }
    product.write("job.yaml", json.dumps(job | keys))


def write_code(product, source):
    product.write("code.py", textwrap.dedent(source))


def write_multiply(product, body, head="def", imports="import asyncio, ctypes, os, signal, time"):
    """Writes a tool `multiply` that runs `body` first, and returns the job's `episode`."""
    lines = [imports, f"{head} multiply(a: int, b: int) -> int:"]
    lines += [
        '    """Multiplies.\n\n    Args:\n        a: A factor.\n        b: A factor.\n    """'
    ]
    lines += [textwrap.indent(textwrap.dedent(body).strip(), "    "), "    return a * b\n"]
    product.write("code.py", "\n".join(lines))
    return {"tools": ["code.py:multiply"]}


def start_server(product, model=AGENT, *arguments):
    """Returns the process of `rankherd serve` once it serves, and its base URL."""
    process = product.start("serve", model, "device=cpu", "--listen=:0", *arguments)
    product.env["RANKHERD_CONTROLLER"] = process.stdout.readline().split()[3].rstrip(";")
    line = next((line for line in process.stdout if line.startswith("serving")), None)
    assert line, process.stderr.read()
    return process, line.split(" at ")[-1].split(",")[0]


def run_client(product, script, *arguments, python=sys.executable):
    """Runs a script from tests/e2e/agents in the product's namespace, and returns its JSON."""
    product.env |= {"OPENAI_API_KEY": TOKEN, "OPENAI_AGENTS_DISABLE_TRACING": "1"}
    process = product.start(TOOLS.with_name(script), *arguments, program=python)
    return json.loads(product.finish(process).stdout.splitlines()[-1])
