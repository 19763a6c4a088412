"""Episodes that a program leads through OpenAI's API."""

import itertools
import sys

import pytest
from agent_jobs import AGENT, TOOLS, write_agent_job
from product import cases
from replay import assert_replays
from tokenizers import Tokenizer

PROGRAMS = TOOLS.with_name("programs.py")
TOKENIZER = Tokenizer.from_file(str(AGENT / "tokenizer.json"))


def write_program_job(product, name, kind="qwen2.5", question="Hello.", **episode):
    write_agent_job(product, [question], {"program": f"{PROGRAMS}:{name}"} | episode, kind, None)


def sampled_runs(sequence):
    pairs = zip(sequence["response_ids"], sequence["response_mask"], strict=True)
    runs = itertools.groupby(pairs, lambda pair: pair[1])
    return [[token for token, _ in run] for is_sampled, run in runs if is_sampled]


@pytest.mark.parametrize(
    ("program", "kind", "count"),
    cases(
        every=[
            ("converse", "qwen2.5", 1),
            ("converse", "llama3", 1),
            ("continue_text", "qwen2.5", 1),
            ("converse", "qwen3", 2),
            ("forget", "qwen2.5", 2),
        ],
        quick=[
            ("converse", "llama3", 1),
            ("continue_text", "qwen2.5", 1),
            ("converse", "qwen3", 2),
        ],
    ),
)
def test_turns_merge_unless_the_history_is_rewritten(product, program, kind, count):
    write_program_job(product, program, kind)
    product.run("grpo.samples_per_prompt=8")
    for sample in product.samples():
        sequences = [sample, *sample.get("further_sequences", [])]
        first, _ = [run for sequence in sequences for run in sampled_runs(sequence)]
        assert len(sequences) == count
        # The model spells its greeting in other tokens than the tokenizer would.
        assert len(TOKENIZER.encode(TOKENIZER.decode(first, False)).ids) < len(first)
        whole = TOKENIZER.decode(sequences[-1]["prompt_ids"] + sequences[-1]["response_ids"])
        assert whole.count("<think>") == (kind == "qwen3")
    assert assert_replays(product.out, steps=1).first_gradient_error < 1e-4
    assert product.metrics()[0]["episode/sequences/mean"] == count


def test_an_agent_of_openais_framework_trains_as_one_sequence(isolated):
    write_program_job(isolated, "use_openai_agents", question="Go on to 60.")
    isolated.env["OPENAI_AGENTS_DISABLE_TRACING"] = "1"
    isolated.run(f"interpreter={sys.executable}", "grpo.samples_per_prompt=6")
    for sample in isolated.samples():
        assert "further_sequences" not in sample and len(sampled_runs(sample)) == 3
        assert sample["reward"] == 12 + 60 + len(sample["response"])
        assert [m["content"] for m in sample["messages"] if m["role"] == "tool"] == ["12", "60"]
    assert_replays(isolated.out, steps=1)


def test_a_key_opens_only_its_own_episode(product):
    write_program_job(product, "borrow_a_key", concurrency=1)
    product.run()
    assert [sample["reward"] for sample in product.samples()] == [0, 1, 2, 3]


@pytest.mark.parametrize(("program", "reward"), [("stop_when_told", 3), ("never_stop", 0)])
def test_a_program_that_runs_out_of_turns_is_cut_off_and_has_not_failed(product, program, reward):
    write_program_job(product, program, max_turns=3)
    product.run("reward=[{builtin: regex, pattern: absent}]")
    assert {(s["stop"], s["reward"]) for s in product.samples()} == {("length", reward)}
    assert product.metrics()[0]["episode/turns/max"] == 3


@pytest.mark.slow
def test_unusual_requests_keep_to_the_limits_and_train_what_the_program_saw(product):
    rows = ["many", "at once", "score", "close", "long history", "bad token"]
    episode = {"program": f"{PROGRAMS}:do_as_the_row_says", "max_turns": 8}
    write_agent_job(product, rows, episode)
    product.env["PGPASSWORD"] = "12345678"
    product.run("grpo.samples_per_prompt=2", "data.max_prompt_tokens=100")
    samples = dict(zip(rows, product.samples()[::2], strict=True))
    lengths = {
        row: sorted(len(s["response_ids"]) for s in [own, *own.get("further_sequences", [])])
        for row, own in samples.items()
    }
    assert (lengths["many"], lengths["at once"]) == ([25] * 8, [40, 80, 80])
    assert lengths["score"] == lengths["bad token"] == [3]
    assert len(lengths["close"]) == 1 and sum(lengths["long history"]) < 200
    assert {samples[row]["stop"] for row in ("many", "at once", "long history")} == {"length"}
    returned = [own["rewards"]["do_as_the_row_says"] for own in samples.values()]
    assert returned == [0.12345678] * 5 + [400]
    assert assert_replays(product.out, steps=1).first_gradient_error < 1e-4


def test_a_template_that_always_drops_the_thinking_rewrites_the_history(product):
    write_program_job(product, "converse", "qwen3")
    template = (AGENT / "templates/qwen3.jinja").read_text()
    forgetful = template.replace(r"'<think>\n' + thought + '\n</think>\n\n'", "''")
    assert forgetful != template
    product.run(f"data.chat_template={product.write('forgetful.jinja', forgetful)}")
    assert product.metrics()[0]["episode/sequences/mean"] == 2


FAILURES = {
    "leave_a_stream_unread": "after turn 1: no result within 1s (programs.py:",
    "crash_when_cut_off": "after turn 1: its process exited with code 3",
    "hang": "after turn 1: no result within 1s (programs.py:",
    "fail": "after turn 1: KeyError: 'absent' (programs.py:",
    "ask_nothing": "before its first turn: it made no request",
}


@pytest.mark.parametrize("program", cases(FAILURES, ["leave_a_stream_unread"]))
@pytest.mark.slow
def test_a_program_that_hangs_or_fails_is_named(product, program):
    write_program_job(product, program, timeout="1s")
    product.run("rollout.max_new_tokens=1500", status=1)
    assert f"the program {program} on row 0, {FAILURES[program]}" in product.only_error()["summary"]
