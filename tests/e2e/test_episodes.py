"""Episodes with tools and environments, held to TRL's tokens and to plain PyTorch's gradients."""

import pytest
from agent_jobs import (
    AGENT,
    THREE_TIMES_FOUR,
    TOOLS,
    TRL_EPISODES,
    USUAL_TOOLS,
    write_agent_job,
    write_code,
    write_multiply,
)
from product import DEVICES, cases
from python_jobs import write_driver
from replay import assert_replays
from replay_ppo import assert_ppo_replays
from tokenizers import Tokenizer

QUESTIONS = [THREE_TIMES_FOUR, "Go on to 60.", "Divide by zero.", "Look up both."]
QUESTIONS += ["Use a hammer.", "Mumble."]
LAYOUTS = {
    "qwen2.5": [],
    "qwen3": ["policy.parallel.tp=2", "rollout.parallel.tp=2"],
    "llama3": ["policy.parallel.cp=2", "grpo.mini_batch_prompts=3"],
}
TOKENIZER = Tokenizer.from_file(str(AGENT / "tokenizer.json"))


def assert_are_trls(samples, kind):
    fields = ("prompt_ids", "response_ids", "response_mask")
    expected = {tuple(str(e[f]) for f in fields): e for e in TRL_EPISODES if e["kind"] == kind}
    for sample in samples:
        key = tuple(str(sample[field]) for field in fields)
        assert key in expected, TOKENIZER.decode(sample["prompt_ids"] + sample["response_ids"])
        # TRL leaves the thinking in a reply that it cannot parse.
        if expected[key]["question"] != "Mumble.":
            assert sample["messages"][1:] == expected[key]["completion"]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kind", LAYOUTS)
@pytest.mark.slow
def test_tokens_and_masks_are_trls_and_the_gradient_is_pytorchs(product, kind, device):
    write_agent_job(product, QUESTIONS, {"tools": USUAL_TOOLS}, kind, device=device)
    product.run(*LAYOUTS[kind], "grpo.samples_per_prompt=8", "--share-gpus")
    samples = product.samples()
    assert_are_trls(samples, kind)
    assert assert_replays(product.out, steps=1).first_gradient_error < 1e-4

    def survives_encoding(sample):
        text = TOKENIZER.decode(sample["response_ids"], skip_special_tokens=False)
        return TOKENIZER.encode(text).ids == sample["response_ids"]

    assert {s["response"] for s in samples if not survives_encoding(s)} == {"It is sixty."}
    (metrics,) = product.metrics()
    assert metrics["episode/tool_calls/mean"] == pytest.approx(7 / 6)
    assert metrics["episode/tool_errors/mean"] == pytest.approx(2 / 6)
    assert metrics["episode/turns/mean"] == pytest.approx((13 if kind == "llama3" else 12) / 6)
    assert (metrics["episode/turns/min"], metrics["episode/sequences/mean"]) == (1, 1)


@pytest.mark.slow
def test_an_environment_rewards_its_episode_and_rewards_see_it_and_the_conversation(product):
    reward = """
def score(prompts, completions, environments, **_):
    assert all(prompt[-1]["content"] == "Count. Go." for prompt in prompts)
    assert all([m["role"] for m in c[:2]] == ["assistant", "tool"] for c in completions)
    return [10 * own.count + len(c[-1]["content"]) for own, c in zip(environments, completions)]

def as_in_verl(data_source, solution_str, ground_truth, extra_info):
    assert solution_str.count("<tool_response>") == 2
    return len(extra_info["messages"])
"""
    rows = [{"prompt": "Count.", "start": 0}] * 2
    write_agent_job(product, rows, {"environment": f"{TOOLS}:Counter"}, reward=reward, steps=2)
    rewards = "[{python: 'reward.py:score'}, {python: 'reward.py:as_in_verl', weight: 0}"
    product.run(
        f"reward={rewards}, {{builtin: regex, pattern: '^Done'}}]", "data.validation=rows.jsonl"
    )
    assert_are_trls(product.samples(), "qwen2.5")
    assert {(s["response"], s["reward"]) for s in product.samples()} == {
        ("Done.", 28),
        ("Counted.", 30),
    }
    last = product.metrics()[-1]
    assert (last["rewards/Counter/mean"], last["rewards/as_in_verl/mean"]) == (2, 6)
    assert (last["val-aux/rows/Counter/mean@1"], last["val-aux/rows/turns/mean@1"]) == (2, 3)


def test_each_environment_keeps_its_thread_and_is_reused_and_needs_no_other_reward(product):
    write_code(
        product,
        """
        import sqlite3

        class Store:
            made = 0

            def __init__(self):
                Store.made += 1
                self._database = sqlite3.connect(":memory:")

            async def reset(self, **row):
                return " Go."

            def add(self) -> int:
                "Counts."
                return self._database.execute("select 1").fetchone()[0]

            async def get_reward(self):
                return Store.made

        KINDS = {"store": Store}
        """,
    )
    rows = [{"prompt": "Count.", "environment": "store"}]
    write_agent_job(product, rows, {"environment": "code.py:KINDS"}, reward=None, steps=2)
    product.run()
    assert [line["episode/tool_errors/mean"] for line in product.metrics()] == [0, 0]
    assert {sample["reward"] for sample in product.samples()} == {4}


@pytest.mark.slow
def test_no_episode_waits_for_anothers_tool(product):
    episode = write_multiply(
        product, "BARRIER.wait()", imports="import threading\nBARRIER = threading.Barrier(300)"
    )
    write_agent_job(product, [THREE_TIMES_FOUR], episode)
    product.run("grpo.samples_per_prompt=300", "grpo.kl_coef=0", "log={}")
    (metrics,) = product.metrics()
    assert (metrics["episode/tool_calls/mean"], metrics["episode/tool_errors/mean"]) == (1, 0)


@pytest.mark.slow
def test_the_limits_on_turns_tokens_and_concurrency_end_and_pace_episodes(product):
    body = """
        assert LOCK.acquire(blocking=False)
        time.sleep(0.02)
        LOCK.release()
        open(os.environ["CALLS"], "a").write(f"{a} ")
    """
    product.env["CALLS"] = str(product.folder / "calls")
    episode = write_multiply(
        product, body, imports="import os, threading, time\nLOCK = threading.Lock()"
    )
    write_agent_job(product, ["Go on to 60."], episode | {"max_turns": 2, "concurrency": 1})
    product.run()
    assert (product.folder / "calls").read_text() == "3 " * 4
    first = product.samples()[0]
    assert (first["stop"], "tool_calls" in first["messages"][-1]) == ("eos", True)

    # The first result does not fit, and so is left out.
    sampled = first["response_mask"].index(0)
    product.out = product.folder / "short"
    product.run(f"rollout.max_new_tokens={sampled + 5}")
    for sample in product.samples():
        assert (sample["stop"], sample["response_mask"]) == ("length", [1] * sampled)
        assert sample["messages"][-1]["role"] == "assistant"


@pytest.mark.slow
def test_ppo_gives_values_and_advantages_only_to_sampled_tokens(product):
    write_agent_job(product, QUESTIONS[:3], {"tools": USUAL_TOOLS}, algorithm="ppo", steps=2)
    product.run("ppo={gamma: 0.9, lam: 0.8, kl_in_reward: true}", "critic.lr=0.001")
    assert_ppo_replays(product.out, steps=2)


@pytest.mark.slow
def test_an_asynchronous_job_keeps_episodes_in_flight_across_updates(product):
    episode = write_multiply(product, "time.sleep(0.1)")
    write_agent_job(product, QUESTIONS[:2] * 2, episode, placement="separate", steps=4)
    product.run(
        "rollout.max_staleness=2",
        "data.prompts_per_step=2",
        "grpo.kl_coef=0",
        "grpo.samples_per_prompt=8",
    )
    assert_replays(product.out, steps=4)
    assert max(line["training/updates_behind"] for line in product.metrics()) > 0


def test_a_driver_in_python_runs_and_scores_episodes(product):
    source = """
        from dataclasses import replace

        def main(job):
            training = job.training

            def step(number):
                prompts = training.data.draw(1)
                completions = training.rollout.run_episodes(prompts).get()
                scores = training.rewards.score(prompts, completions).get()
                (sequence,) = completions[0].episode.sequences
                trained = [replace(sequence, weights=1, advantages=1)]
                logprobs = training.policy.backward(trained).get().logprobs[0]
                training.policy.update()
                gap = abs(logprobs - sequence.rollout_logprobs).max()
                return {"gap": float(gap), "reward": scores[0].total}

            training.run(step)
    """
    write_agent_job(
        product,
        [{"prompt": "Count.", "start": 0}],
        {"environment": f"{TOOLS}:Counter"},
        reward=None,
    )
    product.run(write_driver(product, source), "grpo.kl_coef=0")
    assert_are_trls(product.samples(), "qwen2.5")
    assert product.metrics()[0]["gap"] < 1e-4 and product.metrics()[0]["reward"] == 2


def test_a_secret_in_a_tools_exception_reaches_neither_the_model_nor_the_run(product):
    secrets = {
        "SEARCH_API_KEY": "sk-0123456789abcdef",
        "LOGIN": "only-forwarded",
        "AWS_SECRET_ACCESS_KEY": "/begins+with/a/slash",
        "A_PASSWORD": "a\\b\"c'd",
        "B_PASSWORD": "hunter2",
    }
    # This password is an ordinary word, which the data has too.
    product.env |= secrets | {"PGPASSWORD": "times"}
    episode = write_multiply(product, f"raise OSError(' '.join(map(os.getenv, {list(secrets)})))")
    write_agent_job(product, [THREE_TIMES_FOUR], episode | {"max_turns": 2}, env={"LOGIN": None})
    product.run("rollout.max_new_tokens=400")
    sample = product.samples()[0]
    hidden = " ".join(f"[secret {name}]" for name in secrets)
    assert sample["messages"][2]["content"] == str({"error": hidden})
    assert hidden in TOKENIZER.decode(sample["response_ids"])
    assert THREE_TIMES_FOUR in TOKENIZER.decode(sample["prompt_ids"])
    stored = b"".join(path.read_bytes() for path in product.out.rglob("*") if path.is_file())
    assert not [value for value in secrets.values() if value.encode() in stored]


REFUSALS = {
    "no_docstring": ("def f(a: int): pass", {"tools": ["code.py:f"]}, [], "the tool f: "),
    "no_reset": ("class Game: pass", {"environment": "code.py:Game"}, [], "no method `reset`"),
    "no_reward": (
        "class Game:\n    def reset(self): pass",
        {"environment": "code.py:Game"},
        ["reward=null"],
        "has no get_reward()",
    ),
    "no_package": ("import absent", {"program": "code.py:f"}, [], "Set `interpreter`"),
    "wrong_program": ("def f(row): pass", {"program": "code.py:f"}, [], "(row, base_url, api_key)"),
    "both": ("", {"program": "code.py:f", "tools": USUAL_TOOLS}, [], "calls its own tools"),
    "no_file": ("", {"tools": ["absent.py:f"]}, [], "episode.tools: there is no Python file"),
    "template_without_tools": (
        "{{ messages[0].content }}",
        {"tools": USUAL_TOOLS},
        ["data.chat_template=code.py"],
        "writes no tool calls",
    ),
    "tools_lengthen_the_prompt": (
        "",
        {"tools": USUAL_TOOLS},
        ["data.max_prompt_tokens=100"],
        "rows.jsonl:1: the prompt has",
    ),
}


@pytest.mark.parametrize(
    "case", cases(REFUSALS, ["no_docstring", "both", "template_without_tools"])
)
def test_a_mistake_in_the_episodes_code_is_refused_before_a_model_loads(product, case):
    source, episode, overrides, message = REFUSALS[case]
    product.write("code.py", source)
    write_agent_job(product, [THREE_TIMES_FOUR], episode)
    result = product.run(*overrides, status=2)
    assert message in result.stderr and "loading the model" not in result.stdout
