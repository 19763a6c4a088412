"""Users' reward functions: their forms, their pool, and their failures."""

import json
import os
import sys

import pytest
from outcomes import outcome, undisturbed
from product import ROOT, cases, full

FAILS_ON_ROW_1 = {
    "raises": "raise KeyError('lost')",
    "loops": "while True: pass",
    "dies": "os._exit(3)",
}


@pytest.fixture
def rows(product):
    """Three rows in order, whose answers are their numbers."""
    data = product.write_rows(
        "rows.jsonl", [{"prompt": f"Say {n}.", "answer": n} for n in range(3)]
    )
    return [f"data.train={data}", "data.shuffle=false"]


def test_a_trl_data_set_trains_with_two_trl_rewards(product):
    rows = [{"prompt": [{"role": "user", "content": f"{n} + 0?"}], "answer": n} for n in range(3)]
    data = product.write("rows.json", json.dumps(rows, indent=2))
    file = ROOT / "examples/trl_rewards.py"
    reward = f"reward=[{{python: '{file}:correct'}}, {{python: '{file}:brief', weight: 0.5}}]"
    product.run(f"data.train={data}", reward, "steps=1")
    step = product.metrics()[0]
    brevity = [1 / len(sample["response_ids"]) for sample in product.samples()]
    assert step["rewards/brief/mean"] == pytest.approx(sum(brevity) / 15)
    total = step["rewards/correct/mean"] + step["rewards/brief/mean"] / 2
    assert step["critic/rewards/mean"] == pytest.approx(total)


@pytest.mark.parametrize(
    "source",
    [
        "def score(prompts, completions, answer, scale): "
        "return [scale * len(c) + a for c, a in zip(completions, answer)]",
        full(
            "async def score(completions, **given): "
            "return [given['scale'] * len(c) + a for c, a in zip(completions, given['answer'])]"
        ),
        "async def score(data_source, solution_str, ground_truth, extra_info=None, scale=0): "
        "return [0, 1, len(solution_str) * 2][scale] + ground_truth",
        "def score(data_sources, solution_strs, ground_truths, extra_infos, scale): "
        "return [scale * len(s) + g for s, g in zip(solution_strs, ground_truths)]",
    ],
    ids=["trl", "async_trl", "async_verl", "verl_batch"],
)
def test_each_form_gets_its_own_samples_and_kwargs(product, rows, source):
    product.run(*rows, product.python_reward(source, "kwargs: {scale: 2}, workers: 2"), "steps=1")
    assert all(s["reward"] == 2 * len(s["response"]) + s["row"] for s in product.samples())


def test_a_trl_reward_that_does_not_apply_leaves_the_others_to_count(product, rows):
    source = """
def score(completions, answer, log_metric, trainer_state, **_):
    log_metric("left", trainer_state.max_steps - trainer_state.global_step)
    return [None if a else 2 for a in answer]
def other(completions, answer, **_): return [5 if a < 2 else None for a in answer]
"""
    product.write("two.py", source)
    product.run(*rows, "reward=[{python: 'two.py:score'}, {python: 'two.py:other'}]")
    assert [sample["reward"] for sample in product.samples()[:15:5]] == [7, 5, None]
    assert product.metrics()[0]["rewards/score/left/mean"] == 3


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def score(completions, **_): return [1]", "returned 1 scores for 5 responses"),
        ("async def score(a, b, c): raise OSError('no judge')", "OSError: no judge"),
        (
            "import asyncio\nasync def score(a, b, c): await asyncio.sleep(99)",
            "no result within 1s",
        ),
    ],
)
def test_a_failure_names_its_cause_and_sample(product, rows, source, message):
    product.run(*rows, product.python_reward(source, "timeout: 1s"), status=1)
    error = product.only_error()
    assert (error["kind"], error["step"], error["phase"]) == ("REWARD_FAILED", 1, "score")
    assert message in error["summary"]
    assert "reward_host.py" not in error["evidence"].get("traceback", "")
    assert {"row", "response"} <= set(error["evidence"])


@pytest.mark.parametrize("failure", cases(FAILS_ON_ROW_1, quick=["dies"]))
@pytest.mark.slow
def test_failures_are_never_a_silent_zero_and_stop_the_job_beyond_their_budget(
    product, rows, failure
):
    source = f"""
import os
def score(a, b, row):
    if row == 1:
        {FAILS_ON_ROW_1[failure]}
    return 1
"""
    job = [*rows, "steps=1", "grpo.samples_per_prompt=2"]
    job += [product.python_reward(source, "timeout: 1s, workers: 2, max_failures: 0.34")]
    assert "warning: " in product.run(*job).stdout
    assert [sample["reward"] for sample in product.samples()] == [1, 1, None, None, 1, 1]
    assert product.metrics()[0]["critic/rewards/failed"] == 2

    product.out = product.folder / "scored"
    product.run(*job, "reward.0.failure_score=-3")
    assert [sample["reward"] for sample in product.samples()] == [1, 1, -3, -3, 1, 1]

    product.out = product.folder / "stopped"
    product.run(*job, "reward.0.max_failures=0.2", status=1)
    assert "failed on 2 of 6 samples, and max_failures allows 1" in product.only_error()["summary"]


@pytest.mark.parametrize(
    "source",
    [
        "def score(a, b, c, gain=3): return gain",
        "def score(a, b, c=None, extra={}): return len(extra) + 1",
        "def score(*given, less=1): return len(given) - less",
    ],
)
def test_a_function_gets_our_arguments_by_position_and_keeps_its_options(product, rows, source):
    product.run(*rows, product.python_reward(source), "steps=1")
    assert product.metrics()[0]["critic/rewards/mean"] == 3


@pytest.mark.parametrize(
    ("raised", "kind"), [("KeyError", "REWARD_FAILED"), ("MemoryError", "OUT_OF_MEMORY")]
)
@pytest.mark.slow
def test_a_failure_loses_no_finished_step(product, rows, raised, kind):
    source = f"""
import os
def score(completions, trainer_state, **_):
    if trainer_state.global_step == 2 and os.path.exists({str(product.folder / "bug")!r}):
        raise {raised}
    return list(map(len, completions))
"""
    job = [*rows, product.python_reward(source), "checkpoint.every=10"]
    bug = product.write("bug", "")
    assert "saved step 2 for --resume" in product.run(*job, status=1).stdout
    error = product.only_error()
    assert (error["kind"], error["step"], error["phase"]) == (kind, 3, "score")
    bug.unlink()
    assert "training for 1 step " in product.run(*job, "--resume").stdout
    assert outcome(product.out) == undisturbed(product, *job)


def test_what_a_late_reward_has_started_ends_with_it(product, rows):
    source = f"""
import fcntl, subprocess
def score(a, b, row):
    lock = open({str(product.folder / "lock")!r}, "w")
    fcntl.flock(lock, fcntl.LOCK_EX)
    if row == 0: subprocess.run(["sleep", "99"], pass_fds=[lock.fileno()])
    return 1
"""
    reward = product.python_reward(source, "timeout: 2s, max_failures: 1")
    product.run(*rows, reward, "steps=1", "grpo.samples_per_prompt=1")
    scores = {sample["row"]: sample["reward"] for sample in product.samples()}
    assert scores == {0: None, 1: 1, 2: 1}


def test_a_pool_runs_on_main_threads_at_once(product, rows):
    source = f"""
import os, pathlib, signal, time
met = pathlib.Path({str(product.folder)!r})
def score(a, b, c):
    signal.signal(signal.SIGALRM, signal.SIG_IGN)  # As math_verify does; only a main thread may.
    (met / f"{{os.getpid()}}.pid").touch()
    while len(list(met.glob("*.pid"))) < 3: time.sleep(0.01)
    return os.getpid()
"""
    product.run(*rows, product.python_reward(source, "workers: 3"), "steps=1")
    assert len({sample["reward"] for sample in product.samples()}) == 3


def test_an_async_reward_has_a_whole_group_under_way_at_once(product, rows):
    source = """
import asyncio
everyone = asyncio.Barrier(5)
async def score(a, b, c): return await everyone.wait()
"""
    product.run(*rows, product.python_reward(source), "steps=1")
    assert sorted(sample["reward"] for sample in product.samples()[:5]) == [0, 1, 2, 3, 4]


def test_time_in_the_queue_is_no_part_of_the_deadline(product, rows):
    source = "import time\ndef score(a, b, c): return time.sleep(0.25) or 1"
    product.run(*rows, product.python_reward(source, "timeout: 2s"), "steps=1")
    assert product.metrics()[0]["timing_s/step"] > 2


def test_rewards_work_while_other_responses_are_generated(product, rows):
    """One rollout rank never ends, so only what the other has ended can reach the reward."""
    source = "def score(a, b, c): raise ValueError('reached')"
    job = [product.python_reward(source), "policy.parallel.dp=2", "--inject=hang:rollout/1@1"]
    product.run(*rows, *job, status=1)
    assert "reached" in product.only_error()["summary"]


@pytest.mark.slow
def test_a_reward_runs_in_the_interpreter_that_the_job_names(product):
    (product.folder / "env").mkdir()
    product.write("env/only_here.py", "")
    script = f'#!/bin/sh\nPYTHONPATH="{product.folder}/env" exec "{sys.executable}" "$@"\n'
    interpreter = product.write("env/their-python", script)
    interpreter.chmod(0o755)
    reward = product.python_reward("import only_here\ndef score(a, b, c): return 4")
    assert "Set `interpreter`" in product.run(reward, status=2).stderr
    assert "there is no program" in product.run(reward, "interpreter=/absent", status=2).stderr
    product.run(reward, f"interpreter={interpreter}", "steps=1")
    assert product.metrics()[0]["critic/rewards/mean"] == 4

    product.out = product.folder / "by_name"
    folder, name = os.path.split(interpreter)
    product.env["PATH"] = f"{folder}:{product.env['PATH']}"
    product.run(reward, f"interpreter={name}", "steps=1")
    assert product.metrics()[0]["critic/rewards/mean"] == 4


def test_reward_ranks_are_spread_over_the_nodes_and_all_score_groups(product, cluster):
    source = "import os\ndef score(a, b, c): return os.getppid()"
    job = cluster.submit_endless(product.python_reward(source), "scheduling.reward_ranks=2")
    ranks = [actor for actor in cluster.job(job)["actors"] if actor["role"] == "reward"]
    assert sorted(actor["node"] for actor in ranks) == ["n0", "n1"]
    product.call("cancel", job)
    assert len({sample["reward"] for sample in product.samples()}) == 2
