"""However a job ends, what was whole is saved, and a resume gets to the undisturbed weights."""

import contextlib
import itertools
import os
import random
import signal
import subprocess
import time

import psutil
import pytest
from harm import Relay, may_mount
from outcomes import finished_steps, newest_checkpoint, outcome, undisturbed
from product import ENDLESS, Cluster, cases, temporary_product, wait_for

JOB = ["steps=8", "checkpoint.every=3", "rollout.max_new_tokens=4"]
REWARD = """
import os, time

def score(completions, trainer_state, **_):
    if os.environ.get("FAIL_AT") == str(trainer_state.global_step + 1):
        raise ValueError("no")
    # The job cannot finish before the test has ended it.
    while trainer_state.global_step == 7 and os.path.exists("hold"):
        open("held", "w").close()
        time.sleep(0.01)
    return [float(len(c) % 3) for c in completions]
"""
USERS_FILES = ["notes.txt", "owner", "trace-1.json", "logs/agent.log", "model.partial/notes.txt"]
# Each role fails in a phase of its own: generate, score, reference, train, and between steps.
ROLES = ["rollout/1", "reward/0", "reference/1", "policy/1", "driver/0"]
DRILLS = [
    *itertools.product(["crash", "exception", "oom", "hang"], ROLES),
    *itertools.product(["device_error"], ["rollout/1", "reference/1", "policy/1"]),
    *itertools.product(["wrong_shape", "skip_collective"], ["policy/1"]),
]
SIGNALS = ["SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2", "SIGQUIT", "SIGKILL", "SIGPIPE"]
ENDINGS = [
    *DRILLS,
    # A signal comes at a random moment, at the start, or while that role is slow.
    *itertools.product(SIGNALS, ["any", "startup", *ROLES]),
    ("reward_raises", "any"),
    ("rank_stopped", "any"),
    ("agent_killed", "any"),
    ("controller_killed", "any"),
]
QUICK = [
    *random.Random(21).sample([drill for drill in DRILLS if drill[0] != "hang"], 1),
    *itertools.product(["SIGINT", "SIGPIPE", "reward_raises", "controller_killed"], ["any"]),
]


def await_hold(product):
    """Returns once the reward holds up step 8."""
    (product.folder / "held").unlink(missing_ok=True)
    wait_for((product.folder / "held").exists)


def driver_phase(product):
    return next(a["phase"] for a in product.status()["jobs"][-1]["actors"] if a["role"] == "driver")


@pytest.fixture(scope="module")
def expected():
    with temporary_product() as product:
        return undisturbed(product, *JOB, "policy.parallel.dp=2", product.python_reward(REWARD))


def strike(product, run, how):
    if how == "SIGPIPE":
        run.stdout.close()
    elif how == "rank_stopped":
        os.kill(product.pid_of("policy", 1), signal.SIGSTOP)
    elif how.endswith("_killed"):
        service = how.removesuffix("_killed")
        next(p for p in psutil.Process(run.pid).children() if p.cmdline()[1] == service).kill()
    else:
        run.send_signal(getattr(signal, how))


def end_job(product, job, how, where, dice):
    """Returns whether the last finished step was whole, and so must have been saved."""
    step = dice.randint(2, 6)
    if (how, where) in DRILLS:
        impatient = ["timeouts.progress=3s"] if how == "hang" else []
        product.run(*job, *impatient, f"--inject={how}:{where}@{step}", status=1)
        assert finished_steps(product) == step - 1
        # The other rank holds the whole state.
        return True
    if how == "reward_raises":
        product.run(*job, f"env.FAIL_AT={step}", status=1)
        return True
    hold = product.write("hold", "")
    slow = [f"--inject=slow:{where}@{step}"] if where in ROLES else []
    run = product.start("run", product.job, *job, *slow, "--out", product.out)
    product.env["RANKHERD_CONTROLLER"] = run.stdout.readline().split()[3].rstrip(",")
    if where != "startup":
        wait_for(lambda: finished_steps(product) >= step - 1)
    time.sleep(0.5 if slow else dice.random() / 20)
    strike(product, run, how)
    hold.unlink()
    run.wait(timeout=120)
    wait_for(lambda: not product.processes())
    return how not in ("SIGKILL", "agent_killed", "rank_stopped")


@pytest.mark.parametrize(("how", "where"), cases(ENDINGS, QUICK))
@pytest.mark.slow
def test_every_ending_keeps_what_is_whole_and_all_of_the_users_files(product, expected, how, where):
    for name in USERS_FILES:
        (product.out / name).parent.mkdir(parents=True, exist_ok=True)
        (product.out / name).write_text(f"my {name}")
    job = [*JOB, "policy.parallel.dp=2", product.python_reward(REWARD)]
    if end_job(product, job, how, where, random.Random(how + where)):
        assert newest_checkpoint(product.out) == finished_steps(product)
    product.run(*job, "env.FAIL_AT=never", "timeouts.progress=60s", "--resume")
    assert outcome(product.out) == expected
    files = {path.read_bytes() for path in product.out.rglob("*") if path.is_file()}
    assert {f"my {name}".encode() for name in USERS_FILES} <= files
    assert list(product.out.glob(".job-*")) == []


@pytest.mark.slow
def test_a_sharded_policy_is_saved_after_an_error_elsewhere(product):
    job = ["steps=5", "placement=separate", "policy.parallel={dp: 2, zero: 3}", "grpo.kl_coef=0"]
    said = product.run(*job, "--inject=oom:rollout/0@4", status=1).stdout
    assert "saved step 3 for --resume" in said
    product.run(*job, "--resume")
    assert outcome(product.out) == undisturbed(product, *job)


def test_steps_that_cannot_be_saved_are_said_to_be_lost(product):
    job = [
        "policy.parallel={dp: 2, zero: 1}",
        "recovery.snapshots=false",
        "--inject=crash:policy/1@3",
    ]
    assert "steps since the last checkpoint are lost" in product.run(*job, status=1).stdout


@pytest.mark.slow
def test_cancel_saves_from_a_peer_while_a_node_is_lost(cluster, product):
    hold = product.write("hold", "")
    settings = [*JOB, "policy.parallel.dp=2", product.python_reward(REWARD)]
    job = cluster.submit(*settings, "recovery.max_restarts=3", "checkpoint.every=0")
    await_hold(product)
    cluster.agents["n0"].kill()
    wait_for(lambda: "slots in place" in cluster.job(job)["waiting_for"])
    assert "can be resumed" in product.call("cancel", job, "--save").stdout
    assert newest_checkpoint(product.out) == 7
    wait_for(lambda: not list(product.out.glob(".job-*")))
    hold.unlink()
    product.run(*settings, "--resume")
    assert outcome(product.out) == undisturbed(product, *settings)


@pytest.mark.parametrize("cause", ["Ctrl-C", "no controller", "a controller without its state"])
@pytest.mark.slow
def test_agents_let_their_jobs_save_before_they_end_them(product, cause):
    cluster = Cluster(product, agents=())
    timeout = f"--controller-timeout={3 if cause == 'no controller' else 3600}"
    agents = [cluster.start_agent(name, timeout) for name in ("n0", "n1")]
    cluster.await_nodes(2)
    cluster.submit_endless("policy.parallel.zero=3", "checkpoint.every=0")
    if cause == "Ctrl-C":
        agents[1].send_signal(signal.SIGINT)
        product.finish(agents[1])
    else:
        cluster.kill_controller()
    if cause == "a controller without its state":
        cluster.state = product.folder / "fresh"
        cluster.start_controller(cluster.address)
    wait_for(lambda: not product.job_processes())
    assert newest_checkpoint(product.out) == finished_steps(product) > 0


@pytest.mark.slow
def test_a_stop_does_not_wait_for_a_long_phase_and_a_second_ctrl_c_for_nothing(product):
    product.write("hold", "")
    job = [*JOB, product.python_reward(REWARD, "timeout: 10m")]
    # After two interrupts, the regular save of step 6 may not have been committed yet.
    for interrupts, saved in [(2, {3, 6}), (1, {7})]:
        run = product.start("run", product.job, *job, "--resume", "--out", product.out)
        product.env["RANKHERD_CONTROLLER"] = run.stdout.readline().split()[3].rstrip(",")
        await_hold(product)
        # The reward gets its first group during generation. A stop at that time would abandon the
        # step as soon as scoring begins, and so could save before the second interrupt.
        wait_for(lambda: driver_phase(product) == "score")
        run.send_signal(signal.SIGINT)
        assert any("a second Ctrl-C does not wait" in line for line in run.stderr)
        if interrupts == 2:
            time.sleep(0.2)  # Signals that are closer together than 0.1 s count as one.
            run.send_signal(signal.SIGINT)
        product.finish(run, status=130)
        assert newest_checkpoint(product.out) in saved


def test_a_job_that_advances_between_faults_goes_on(product):
    drills = [f"--inject=crash:driver/0@{step}" for step in (2, 3, 4)]
    product.run("steps=4", "recovery.max_restarts=1", *drills)
    assert [error["recovery"]["steps_lost"] for error in product.errors()] == [0, 0, 0]


@pytest.mark.parametrize("script", ["helper.py", "reward_host.py"])
@pytest.mark.slow
def test_a_python_process_that_is_killed_changes_nothing(product, script):
    hold = product.write("hold", "")
    job = [*JOB, product.python_reward(REWARD), "recovery.max_restarts=1"]
    run = product.start("run", product.job, *job, "steps=9", "--out", product.out)
    await_hold(product)
    next(p for p in product.processes() if p.cmdline()[-1].endswith(script)).kill()
    hold.unlink()
    product.finish(run)
    assert outcome(product.out) == undisturbed(product, *job, "steps=9")


def test_a_reset_connection_to_an_agent_is_no_fault(product):
    cluster = Cluster(product, slots=2, agents=())
    with Relay(cluster.address, b"no such mark") as relay:
        agent = cluster.start_agent("n0", "--controller", relay.address)
        cluster.await_nodes(1)
        job = cluster.submit_endless()
        pids = {actor["pid"] for actor in cluster.job(job)["actors"]}
        for _ in range(3):
            relay.reset_connections()
            assert any("is back with" in line for line in agent.stderr)
        step = cluster.job(job)["step"]
        wait_for(lambda: cluster.job(job)["step"] > step + 2)
        assert {actor["pid"] for actor in cluster.job(job)["actors"]} == pids
        assert product.errors() == []


def test_a_dead_agent_is_told_long_before_its_timeout(cluster, product):
    job = cluster.submit_endless("timeouts.node=1h")
    cluster.agents["n1"].kill()
    assert cluster.await_end(job)["error"]["kind"] == "NODE_LOST"


@pytest.mark.slow
def test_a_paused_agent_does_not_fail_a_run(product):
    hold = product.write("hold", "")
    job = [*JOB, product.python_reward(REWARD)]
    run = product.start("run", product.job, *job, "--out", product.out)
    wait_for(lambda: finished_steps(product) > 0)
    next(p for p in psutil.Process(run.pid).children() if "agent" in p.cmdline()).suspend()
    hold.unlink()
    assert "has been continued" in product.finish(run).stderr


@pytest.mark.parametrize(
    ("settings", "steps", "cause"),
    [
        ([ENDLESS], 3, "no sample got a score; does the reward return one?"),
        (
            ["reward=[{builtin: regex, pattern: '^'}]", "grpo.drop_equal_groups=true", "steps=4"],
            4,
            "dropped every group",
        ),
    ],
)
def test_a_job_that_never_updates_fails(product, settings, steps, cause):
    forgetful = product.python_reward("def score(solution_str, ground_truth): 1.0")
    result = product.run(forgetful, *settings, status=1)
    assert result.stdout.count("made no update") == len(product.metrics()) == steps
    assert cause in result.stdout
    assert cause in product.only_error()["summary"]
    assert not (product.out / "model").exists()


def test_a_resumed_job_that_never_updates_fails_too(product):
    product.run("steps=1")
    forgetful = product.python_reward("def score(solution_str, ground_truth): 1.0")
    product.run(forgetful, ENDLESS, "--resume", status=1)
    assert "has made no update in 3 steps" in product.only_error()["summary"]


@pytest.mark.parametrize("every", [0, 1])
def test_weights_that_are_not_finite_are_never_written(product, every):
    overflow = ["steps=1", "optimizer={lr: 1e6, weight_decay: 1e38}", f"checkpoint.every={every}"]
    product.run(*overflow, status=1)
    assert product.only_error()["kind"] == "NON_FINITE"
    assert list(product.out.rglob("*.safetensors")) == []


def test_a_full_disk_leaves_its_error_in_the_run_folder(product):
    if not may_mount():
        pytest.skip("needs the right to mount")
    product.out.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=12m", "none", product.out], check=True)
    try:
        run = product.start_endless_run()
        with contextlib.suppress(OSError):
            (product.out / "filler").write_bytes(bytes(13 << 20))
        product.finish(run, status=1)
        assert "STORAGE_FAILED" in product.call("explain", product.out).stdout
    finally:
        subprocess.run(["umount", "--lazy", product.out], check=True)
