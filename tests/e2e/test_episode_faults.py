"""A tool or a program that hangs or dies is named, and a fault elsewhere does not repeat a tool."""

import os
import signal

import pytest
from agent_jobs import THREE_TIMES_FOUR, write_agent_job, write_multiply
from product import cases, labels, wait_for
from python_jobs import line_of

# Only the second call of the second question, which multiplies 12, is at fault.
QUESTIONS = [THREE_TIMES_FOUR, "Go on to 60."]
LATE = "no result within 1s"
FAULTS = {
    "sleeps": ("def", "time.sleep(1000)", LATE),
    "awaits": ("async def", "await asyncio.sleep(1000)", LATE),
    "blocks_the_loop": ("async def", "time.sleep(1000)", "blocks the event loop"),
    "holds_the_lock": ("def", "print(9**9**a)", "holds Python's global lock"),
    "sleeps_with_the_lock": ("def", "ctypes.PyDLL(None).sleep(1000)", "holds Python's global lock"),
    "crashes": ("def", "ctypes.string_at(0)", "died of Segmentation fault"),
    "crashes_the_loop": ("async def", "ctypes.string_at(0)", "died of Segmentation fault"),
    "exits": ("def", "raise SystemExit(3)", "SystemExit: 3"),
}


def write_faulty_job(product, fault, **episode):
    head, statement, _ = FAULTS[fault]
    tools = write_multiply(product, f"if a == 12:\n    {statement}", head)
    write_agent_job(product, QUESTIONS, tools | {"timeout": "1s"} | episode)


@pytest.mark.parametrize("fault", cases(FAULTS, ["sleeps", "awaits", "holds_the_lock", "crashes"]))
def test_a_tool_that_hangs_or_dies_is_named_with_its_line_row_and_turn(product, fault):
    write_faulty_job(product, fault)
    product.run(status=1)
    error, line = product.only_error(), line_of(product, FAULTS[fault][1], "code.py")
    assert (error["kind"], labels(error["culprits"])) == ("REWARD_FAILED", {"conversation/0"})
    assert "the tool multiply on row 1, after turn 2: " in error["summary"]
    assert FAULTS[fault][2] in error["summary"] and f"(code.py:{line})" in error["summary"]
    assert (error["evidence"]["row"], error["evidence"]["turn"]) == (1, 2)
    assert "in multiply" in error["evidence"]["traceback"]
    wait_for(lambda: not product.processes())


@pytest.mark.parametrize("fault", cases(["crashes", "sleeps", "blocks_the_loop"], ["crashes"]))
@pytest.mark.slow
def test_failures_within_the_budget_cost_only_their_own_episodes(product, fault):
    write_faulty_job(product, fault, max_failures=0.5, failure_score=-1)
    assert "episode/failed counts such samples" in product.run().stdout
    assert [s["reward"] == -1 for s in product.samples()] == [False] * 4 + [True] * 4
    assert product.metrics()[0]["episode/failed"] == 4

    product.out = product.folder / "tighter"
    product.run("episode.max_failures=0.4", status=1)
    assert "failed on 4 of 8 samples, and max_failures allows 3" in product.only_error()["summary"]


PAUSING_TOOL = """
    with open(os.environ["CALLS"], "a") as calls:
        print(a, os.getpid(), file=calls)
    while a == 12 and not os.path.exists(os.environ["CALLS"] + ".go"):
        time.sleep(0.01)
"""


def run_until_the_tools_pause(product, *overrides):
    """Returns the job's process and the file of calls, once 4 episodes are in their second call."""
    calls = product.write("calls", "")
    product.env["CALLS"] = str(calls)
    write_agent_job(product, QUESTIONS, write_multiply(product, PAUSING_TOOL), recovery={})
    process = product.start("run", product.job, *overrides, "--out", product.out)
    product.env["RANKHERD_CONTROLLER"] = process.stdout.readline().split()[3].rstrip(",")
    wait_for(lambda: len(calls.read_text().splitlines()) == 12)
    return process, calls


@pytest.mark.parametrize(
    ("role", "overrides"),
    cases(
        [("rollout", "placement=separate"), ("policy", "seed=0"), ("driver", "seed=0")],
        quick=[("rollout", "placement=separate")],
    ),
)
@pytest.mark.slow
def test_episodes_go_on_after_a_lost_rank_and_no_tool_is_called_twice(product, role, overrides):
    process, calls = run_until_the_tools_pause(product, overrides, "grpo.kl_coef=0")
    # The rank is stopped first, so that the episodes' next requests are in flight when it dies.
    victim = product.pid_of(role)
    os.kill(victim, signal.SIGSTOP)
    product.write("calls.go", "")
    product.await_error()
    product.finish(process)
    assert product.only_error()["kind"] == "WORKER_FROZEN"
    assert (
        sorted(line.split()[0] for line in calls.read_text().splitlines()) == ["12"] * 4 + ["3"] * 8
    )
    recovered = [sample["response_ids"] for sample in product.samples()]

    product.out = product.folder / "undisturbed"
    product.run(overrides, "grpo.kl_coef=0")
    assert recovered == [sample["response_ids"] for sample in product.samples()]


@pytest.mark.slow
def test_a_fault_in_training_does_not_play_the_steps_episodes_again(product):
    product.env["CALLS"] = str(calls := product.write("calls", ""))
    product.write("calls.go", "")
    write_agent_job(product, QUESTIONS, write_multiply(product, PAUSING_TOOL), recovery={}, steps=3)
    product.run("--inject=crash:policy/0@2", "--inject=crash:conversation/0@3")
    assert [error["culprits"][0]["role"] for error in product.errors()] == [
        "policy",
        "conversation",
    ]
    assert len(calls.read_text().splitlines()) == 3 * 12


@pytest.mark.slow
def test_the_calls_of_a_process_that_is_killed_from_outside_are_made_again(product):
    process, calls = run_until_the_tools_pause(product)
    os.kill(int(calls.read_text().split()[1]), signal.SIGKILL)
    product.write("calls.go", "")
    product.finish(process)
    assert product.errors() == [] and product.metrics()[0]["episode/tool_calls/mean"] == 1.5


@pytest.mark.slow
def test_a_tool_may_take_longer_than_the_jobs_limit_on_progress(product):
    write_agent_job(product, QUESTIONS[:1], write_multiply(product, "time.sleep(7)"))
    assert "warning" not in product.run("timeouts.progress=5s").stdout


@pytest.mark.parametrize("role", cases(["rollout", "conversation", "driver"], ["rollout"]))
def test_a_hang_beside_the_episodes_is_still_named(product, role):
    write_agent_job(product, QUESTIONS, write_multiply(product, "pass"))
    product.run("timeouts.progress=5s", f"--inject=hang:{role}/0@1", status=1)
    error = product.only_error()
    assert (error["kind"], labels(error["culprits"])) == ("WORKER_HUNG", {f"{role}/0"})
