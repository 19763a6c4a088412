"""--inject, on each role, and the commands that show what came of it."""

import itertools
import json
import signal

import psutil
import pytest
from product import ENDLESS, cases, full, labels, wait_for

SEPARATE = ["placement=separate", "policy.parallel.dp=3", "reference.parallel.dp=1"]
ACTORS = ["policy/1", "reference/1", "rollout/0", "reward/0", "driver/0"]
METHODS = {"policy": "backward", "reference": "logprobs", "rollout": "generate", "reward": "score"}
PHASES = {"policy": "train", "reference": "reference", "reward": "score"}
KINDS = {
    "crash": "WORKER_CRASHED",
    "exception": "ACTOR_EXCEPTION",
    "oom": "OUT_OF_MEMORY",
    "hang": "WORKER_HUNG",
}
MEMORY_KEYS = {
    "policy": "policy.micro_batch_tokens",
    "reference": "reference.micro_batch_tokens",
    "rollout": "rollout.memory_fraction",
}


def drill(product, inject, *arguments):
    """Returns the error, after checking all that holds for every drill."""
    stderr = product.run(*arguments, "--inject", inject, status=1).stderr
    error = product.only_error()
    assert stderr.startswith(f"{error['kind']} in step {error['step']} ({error['phase']}): ")
    assert len(stderr.splitlines()) <= 25
    assert not labels(error["culprits"]) & labels(error["affected"])
    assert product.processes() == []
    return error


@pytest.mark.parametrize(
    ("kind", "actor"),
    cases(
        itertools.product(KINDS, ACTORS),
        quick=[*itertools.product(KINDS, ["policy/1"]), *zip(KINDS, ACTORS[1:], strict=True)],
    ),
)
def test_each_fault_of_each_role_names_its_rank_and_its_stack(product, kind, actor):
    error = drill(product, f"{kind}:{actor}@2", "policy.parallel.dp=2", "timeouts.progress=2s")
    role, rank = actor.split("/")
    assert (error["kind"], error["step"]) == (KINDS[kind], 2)
    assert error["phase"] == PHASES.get(role, "generate")
    colocated = kind == "crash" and role in MEMORY_KEYS
    assert labels(error["culprits"]) == {
        f"{r}/{rank}" for r in (MEMORY_KEYS if colocated else [role])
    }
    assert error["culprits"][0]["role"] == role

    evidence = error["evidence"]
    frame = "CPUAllocator" if kind == "oom" and role in MEMORY_KEYS else "RunDrills"
    assert frame in evidence["stack"]
    assert evidence.get("method") == METHODS.get(role)
    if kind == "oom":
        assert evidence["peak_bytes"] >= evidence["held_bytes"] > 1 << 20
        assert role not in MEMORY_KEYS or evidence["asked_bytes"] == 1 << 50
        assert MEMORY_KEYS.get(role, "data.prompts_per_step") in error["hint"]
    if kind == "hang":
        assert "driver/0" in evidence["waiting"][-1]
        assert (
            role != "policy"
            or "policy/0 waits for policy/1 in all_reduce" in evidence["waiting"][0]
        )


@pytest.mark.parametrize(
    ("kind", "actor", "rollouts"),
    [
        ("skip_collective", "policy/2", 1),
        full("wrong_shape", "policy/2", 1),
        full("skip_collective", "rollout/1", 2),
        full("wrong_shape", "rollout/1", 2),
        full("skip_collective", "rollout/0", 1),
        ("wrong_shape", "rollout/0", 1),
    ],
)
def test_a_mismatch_needs_no_timeout(product, kind, actor, rollouts):
    layout = [*SEPARATE, f"rollout.parallel.dp={rollouts}", "timeouts.progress=1h"]
    error = drill(product, f"{kind}:{actor}@2", *layout)
    assert (error["kind"], error["step"]) == ("COLLECTIVE_MISMATCH", 2)
    assert labels(error["culprits"]) == {actor}
    assert len(error["evidence"]["calls"]) == 2
    assert len(product.metrics()) == 1


@pytest.mark.parametrize("role", cases(MEMORY_KEYS, quick=["rollout"]))
def test_a_device_error_has_its_call_code_and_device(product, role):
    error = drill(product, f"device_error:{role}/1@2", "policy.parallel.dp=2")
    assert (error["kind"], labels(error["culprits"])) == ("DEVICE_ERROR", {f"{role}/1"})
    assert [error["evidence"][key] for key in ("call", "code", "device")] == [
        "cudaLaunchKernel",
        719,
        "cpu",
    ]


@pytest.mark.parametrize("kind", ["exception", full("device_error")])
def test_the_error_of_a_rollout_replica_without_work_is_not_lost(product, kind):
    layout = ["policy.parallel.dp=4", "rollout.max_new_tokens=2"]
    error = drill(product, f"{kind}:rollout/3@2", *layout)
    assert (error["step"], labels(error["culprits"])) == (2, {"rollout/3"})
    assert len(product.metrics()) == 1


@pytest.mark.slow
def test_one_fault_on_many_ranks_is_one_error(product):
    others = [f"--inject=hang:policy/{rank}@2" for rank in (2, 3)]
    error = drill(
        product, "hang:policy/1@2", "policy.parallel.dp=4", "timeouts.progress=5s", *others
    )
    assert error["summary"].startswith("policy/1-3 on local: each has made no progress")


def test_gradients_that_stay_non_finite_end_the_job(product):
    error = drill(product, "non_finite:policy/1@2", "policy.parallel.dp=3", "steps=9")
    assert (error["kind"], error["step"]) == ("NON_FINITE", 4)
    assert labels(error["culprits"]) == {"policy/1"}
    assert error["evidence"]["parameter"] == "model.layers.0.mlp.down_proj.weight"
    assert error["evidence"]["ranks_with_it"] == 1


def test_a_rollout_replica_that_alone_has_work_is_named_as_a_straggler(product):
    long = "rollout={max_new_tokens: 100000, ignore_eos: true, parallel: {dp: 2}}"
    job = [long, "placement=separate", "data.prompts_per_step=1", "grpo.samples_per_prompt=1"]
    run = product.start("run", product.job, *job, "grpo.kl_coef=0", "--out", product.out)
    product.env["RANKHERD_CONTROLLER"] = run.stdout.readline().split()[3].rstrip(",")
    (straggler,) = wait_for(lambda: [s for j in product.status()["jobs"] for s in j["stragglers"]])
    assert labels([straggler["actor"]]) == {"rollout/0"}


def test_a_slow_rank_is_named_and_never_killed(product):
    run = product.start_endless_run(
        "policy.parallel.dp=3", "timeouts.progress=2s", "--inject", "slow:policy/1@2"
    )
    (straggler,) = wait_for(lambda: product.status()["jobs"][0]["stragglers"])
    assert labels([straggler["actor"]]) == {"policy/1"}
    assert 4 <= straggler["held_up_seconds"] <= 60
    assert "/1 on local held the others up for" in product.call("status").stdout
    assert any(line.split()[1].startswith("3/") for line in run.stdout)
    assert product.metrics()[1]["timing_s/step"] >= 15
    assert product.errors() == []


@pytest.mark.parametrize(
    ("inject", "cause"),
    [
        ("hang", "write KIND:ROLE/RANK@STEP"),
        ("hang:policy/1@99999999999", "write KIND:ROLE/RANK@STEP"),
        ("freeze:policy/0@1", "the kinds are crash, exception, hang"),
        ("hang:critic/0@1", "roles are driver, policy, reference, reward, rollout"),
        ("hang:policy/1@1", "policy has 1 rank"),
        ("hang:policy/0@0", "steps count from 1"),
        ("hang:policy/0@4", "the job has 3 steps"),
        ("wrong_shape:policy/0@1", "policy makes no collectives here"),
        ("non_finite:policy/0@2", "ends before optimizer.non_finite_steps"),
        ("device_error:driver/0@1", "driver has no device"),
        ("non_finite:reward/0@1", "only the policy and a critic have gradients"),
    ],
)
def test_a_drill_that_could_never_fire_is_refused(product, inject, cause):
    assert cause in product.run("--inject", inject, status=2).stderr
    assert not product.out.exists()


@pytest.mark.slow
def test_explain_shows_all_of_an_error_by_job_or_by_folder(cluster, product):
    job = cluster.submit("policy.parallel.dp=2", "steps=12", "--inject", "wrong_shape:policy/1@12")
    error = product.await_error()
    assert json.loads(product.call("explain", job, "--json").stdout) == error
    text = product.call("explain", job).stdout
    ring = error["evidence"]["collectives"]["policy/1"]
    assert len(ring) == 32
    assert all(line in text for line in ring)

    cluster.stop()
    with (product.out / "errors.jsonl").open("a") as errors:
        errors.write('{"kind": "WORKER_HU')
    assert product.call("explain", product.out).stdout == text
    assert product.call("explain", "out").stdout == text
    assert "is not a run folder" in product.call("explain", "./absent", status=2).stderr


def test_a_hang_is_suspect_before_it_is_an_error_and_stacks_shows_where(product):
    run = product.start_endless_run("policy.parallel.dp=3", "--inject", "hang:policy/1@2")
    assert any("warning: policy/1 has made no progress" in line for line in run.stdout)
    (job,) = product.status()["jobs"]
    assert job["state"] == "RUNNING"
    suspects = [actor for actor in job["actors"] if actor["state"] == "SUSPECT"]
    assert labels(suspects) == {"policy/1", "reference/1", "rollout/1"}
    assert "has had no error" in product.call("explain", job["id"], status=1).stderr

    places = product.call("stacks", job["id"]).stdout.split("\n\n")
    (culprit,) = [place for place in places if place.startswith("policy/1 on local")]
    assert "RunDrills" in culprit
    assert "all_reduce #6 of policy.dp (grad_norm)" in culprit
    assert "policy/0,2 wait for policy/1 in all_reduce #8" in places[-1]


def test_processes_can_be_kept_for_a_debugger(product):
    run = product.start_endless_run(
        "policy.parallel.dp=2", "--keep-alive", "--inject", "exception:policy/1@2"
    )
    assert any("kept alive" in line for line in run.stderr)
    (job,) = product.status()["jobs"]
    assert job["state"] == "FAILED"
    assert "policy/0 on local" in product.call("stacks", job["id"]).stdout
    assert psutil.pid_exists(product.only_error()["culprits"][0]["pid"])
    run.send_signal(signal.SIGINT)
    product.finish(run, status=1)
    assert product.processes() == []


def test_a_kept_job_holds_its_slots_until_it_is_cancelled(cluster, product):
    kept = [ENDLESS, "policy.parallel.dp=2", "--keep-alive", "--inject=crash:reward/0@1", "--wait"]
    job = product.call("submit", product.job, *kept, status=1).stdout.strip()
    waiting = cluster.submit("steps=1")
    assert cluster.job(waiting)["state"] == "PENDING"
    assert "its processes are now gone" in product.call("cancel", job).stdout
    assert "has no processes" in product.call("stacks", job, status=1).stderr
    wait_for(lambda: cluster.job(waiting)["state"] == "SUCCEEDED")
