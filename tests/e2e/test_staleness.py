"""Jobs that generate and score the groups of later steps while this one trains."""

import os
import random
import signal
import time

import pytest
from product import ENDLESS, Cluster, full, labels, read_lines, wait_for
from replay import assert_replays

STALE = ["rollout.max_staleness=3", "placement=separate", "grpo.kl_coef=0"]
LENGTH = "def score(source, text, truth): return len(text)"
UNEVEN = """
import asyncio, random
async def score(source, text, truth):
    await asyncio.sleep(random.random() ** 8 / 10)
    return len(text)
"""


def numbered_rows(product, count):
    rows = [{"prompt": f"What is {n}?", "answer": n} for n in range(count)]
    return f"data.train={product.write_rows('rows.jsonl', rows)}"


def assert_each_prompt_once_an_epoch(product, rows, steps):
    """An epoch must be a whole number of steps."""
    samples = product.samples()
    assert [s["step"] for s in samples] == [n // 15 + 1 for n in range(15 * steps)]
    trained = [sample["row"] for sample in samples[::5]]
    for first in range(0, len(trained), rows):
        epoch = trained[first : first + rows]
        assert len(set(epoch)) == len(epoch)
    for sample in samples:
        versions = sample["token_versions"]
        assert versions == sorted(versions)
        assert sample["step"] - 1 - 3 <= versions[0] <= versions[-1] <= sample["step"] - 1


@pytest.mark.slow
def test_a_slow_group_is_passed_over_until_the_bound_makes_a_step_wait_for_it(product):
    source = f"""
import asyncio, pathlib
metrics = pathlib.Path({str(product.out / "metrics.jsonl")!r})
async def score(source, text, row):
    while row == 0 and not (metrics.exists() and metrics.read_text().count("\\n") >= 3):
        await asyncio.sleep(0.01)
    await asyncio.sleep(0.5 if row == 0 else 0)
    return len(text)
"""
    job = [*STALE, numbered_rows(product, 30), "data.shuffle=false", "steps=6"]
    product.run(*job, product.python_reward(source))
    assert {s["step"] for s in product.samples() if s["row"] == 0} == {4}
    assert product.metrics()[3]["training/updates_behind"] == 3
    assert_each_prompt_once_an_epoch(product, 30, 6)


def test_a_call_that_ignores_its_cancellation_fails_no_other_call_of_its_process(product):
    source = """
import asyncio, contextlib
async def score(source, text, row):
    while row == 0:
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.sleep(99)
    await asyncio.sleep(0.3)
    return len(text)
"""
    reward = product.python_reward(source, "timeout: 1s, max_failures: 1")
    job = [*STALE, "rollout.max_staleness=99", numbered_rows(product, 300), "data.shuffle=false"]
    product.start_endless_run(*job, reward)
    wait_for(lambda: '"row":0,' in (product.out / "samples.jsonl").read_text())
    steps = len(product.metrics())
    wait_for(lambda: len(product.metrics()) > steps + 3)
    assert sum(step["critic/rewards/failed"] for step in product.metrics()) == 5


@pytest.mark.slow
def test_weights_change_within_responses_and_the_loss_corrects_for_each_tokens_version(product):
    # Few responses fit into the cache at a time, so the rollout is busy whenever new weights come.
    long = "rollout={max_new_tokens: 100, ignore_eos: true, memory_fraction: 1.0e-9}"
    job = [long, *STALE, "steps=4", "data.prompts_per_step=2", "grpo.samples_per_prompt=2"]
    product.run(*job, product.python_reward(LENGTH), "optimizer.lr=0.004")
    assert any(len(set(sample["token_versions"])) > 1 for sample in product.samples())
    assert_replays(product.out, steps=4)


def kept_bytes(product):
    return sum(file.stat().st_size for file in product.out.glob(".job-*/samples/*"))


def crawl_until(pid, condition):
    """Lets a process run only in short bursts until `condition` is true, and leaves it stopped."""

    def burst():
        for number, seconds in ((signal.SIGCONT, 0.003), (signal.SIGSTOP, 0.02)):
            os.kill(pid, number)
            time.sleep(seconds)
        return condition()

    wait_for(burst)


def submit_until_tokens_are_kept(product, cluster, job):
    """Returns the job's name and the pid of its driver, which is stopped."""
    name = cluster.submit(*job, "recovery.max_restarts=1")
    (driver,) = wait_for(
        lambda: [
            actor["pid"]
            for actor in cluster.job(name).get("actors", [])
            if actor["role"] == "driver" and actor.get("pid")
        ]
    )
    # The driver clocks the rollout, so the responses are far from done when this returns.
    crawl_until(driver, lambda: kept_bytes(product))
    return name, driver


def assert_responses_went_on(product, cluster, name):
    assert cluster.await_end(name)["state"] == "SUCCEEDED"
    assert "recovery" in product.only_error()
    log = product.call("logs", name, "--actor", "driver/0").stdout
    assert "an interrupted group goes on from" in log


@pytest.mark.parametrize("victim", ["rollout", full("driver")])
@pytest.mark.slow
def test_responses_that_a_fault_interrupts_go_on_from_their_tokens(product, victim):
    cluster = Cluster(product, slots=3, agents=["n0"])
    long = "rollout={max_new_tokens: 800, ignore_eos: true, parallel: {dp: 2}}"
    job = [long, *STALE, "steps=1", "data.prompts_per_step=2", "grpo.samples_per_prompt=2"]
    job.append(product.python_reward(LENGTH))
    name, driver = submit_until_tokens_are_kept(product, cluster, job)
    pid = product.pid_of(victim)
    os.kill(driver, signal.SIGCONT)
    os.kill(pid, signal.SIGKILL)
    assert_responses_went_on(product, cluster, name)
    assert_replays(product.out, steps=1)
    calm = product.folder / "undisturbed"
    assert cluster.await_end(cluster.submit(*job, out=calm))["state"] == "SUCCEEDED"
    expected = read_lines(calm / "samples.jsonl")
    assert [s["response"] for s in product.samples()] == [s["response"] for s in expected]


@pytest.mark.slow
def test_a_response_goes_on_under_newer_weights_than_those_of_its_kept_tokens(product):
    cluster = Cluster(product, slots=2, agents=["n0"])
    # The cache has no room for both groups, so the second is unfinished when the first has trained.
    long = "rollout={max_new_tokens: 900, ignore_eos: true, memory_fraction: 1.0e-9}"
    job = [long, *STALE, "steps=2", "data.prompts_per_step=1", "grpo.samples_per_prompt=2"]
    job += [product.python_reward(LENGTH), "optimizer.lr=0.004"]
    name, driver = submit_until_tokens_are_kept(product, cluster, job)
    rollout = product.pid_of("rollout")
    os.kill(rollout, signal.SIGSTOP)
    os.kill(driver, signal.SIGCONT)
    crawl_until(rollout, lambda: cluster.job(name)["step"] > 0)
    os.kill(rollout, signal.SIGKILL)
    assert_responses_went_on(product, cluster, name)
    assert {0, 1} in [set(sample["token_versions"]) for sample in product.samples()]
    assert_replays(product.out, steps=2)


@pytest.mark.parametrize("seed", [0, full(1), full(2), full(3)])
@pytest.mark.slow
def test_a_job_that_is_killed_and_resumed_trains_each_prompt_once_an_epoch(product, seed):
    dice = random.Random(seed)
    job = [*STALE, numbered_rows(product, 12), product.python_reward(UNEVEN), "checkpoint.every=1"]
    job.append("recovery.max_restarts=9")
    for resume in ([], ["--resume"]):
        run = product.start_endless_run(*job, *resume)
        time.sleep(dice.random() / 2)
        role = dice.choice(["policy", "rollout", "reward", "driver"])
        os.kill(product.pid_of(role), signal.SIGKILL)
        done = len(product.metrics())
        wait_for(lambda done=done: len(product.metrics()) > done + 3)
        time.sleep(dice.random() / 2)
        if resume:
            run.send_signal(signal.SIGTERM)
            product.finish(run, status=75)
        else:
            wait_for(lambda: product.kill_all() or not product.processes())
            run.communicate()
    steps = len(product.metrics()) + 5
    product.run(*job, f"steps={steps}", "--resume")
    assert_each_prompt_once_an_epoch(product, 12, steps)


@pytest.mark.parametrize(
    "drill",
    [
        full("crash:policy/0@4"),
        full("crash:rollout/0@6"),
        full("crash:driver/0@4"),
        "crash:reward/0@6",
    ],
)
@pytest.mark.slow
def test_a_recovery_skips_no_prompt(product, drill):
    job = [*STALE, numbered_rows(product, 9), product.python_reward(UNEVEN), "steps=6"]
    product.run(*job, "checkpoint.every=2", "recovery.max_restarts=1", f"--inject={drill}")
    assert "recovery" in product.only_error()
    assert_each_prompt_once_an_epoch(product, 9, 6)


@pytest.mark.parametrize(
    ("drill", "kind"),
    [
        ("hang:rollout/1", "WORKER_HUNG"),
        full("hang:policy/1", "WORKER_HUNG"),
        full("skip_collective:policy/1", "COLLECTIVE_MISMATCH"),
    ],
)
@pytest.mark.slow
def test_a_rank_is_named_while_the_driver_looks_after_two_roles(product, drill, kind):
    job = [*STALE, ENDLESS, product.python_reward(LENGTH), "timeouts.progress=2s"]
    product.run(
        *job, "policy.parallel.dp=3", "rollout.parallel.dp=2", f"--inject={drill}@2", status=1
    )
    error = product.only_error()
    assert (error["kind"], labels(error["culprits"])) == (kind, {drill.partition(":")[2]})
