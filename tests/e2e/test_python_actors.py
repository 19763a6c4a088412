"""Drivers and actors in Python: calls, collectives, diagnosis, recovery and shipping."""

import ast
import contextlib
import os
import re
import shutil
import signal
import sys

import psutil
import pytest
from harm import may_mount
from outcomes import finished_steps
from product import DEVICES, ROOT, Cluster, cases, labels, read_lines, wait_for
from python_jobs import EXAMPLES, line_of, write_actor_job

import rankherd

DRIVERS = ROOT / "tests/e2e/drivers"
STEPPING = """
    import numpy as np

    class Counter(rankherd.Actor):
        def __init__(self):
            self.calls = self.inheritance or 0

        def count(self):
            self.calls += 1
            self.group.all_reduce(np.ones(4), label="ones")
            self.group.all_reduce(np.ones(2), label="more")
            return self.calls

        def bequeath(self):
            return self.calls

    def main(job):
        gang = job.spawn("gang", Counter)
        for step in job.steps():
            calls = gang.all.count().get()
            job.finish_step({"attempt": job.attempt, "first": calls[0], "second": calls[1]})
"""


@pytest.mark.slow
def test_calls_futures_arrays_and_async_methods(product):
    write_actor_job(product, "", slots=3, driver=f"{DRIVERS / 'calls.py'}:main")
    assert "all checks have passed" in product.run().stdout


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.slow
def test_collectives_on_arrays(product, device):
    write_actor_job(product, "", slots=3, driver=f"{DRIVERS / 'collectives.py'}:main")
    assert "all checks have passed" in product.run(f"device={device}").stdout


@pytest.mark.cpu_flavour
@pytest.mark.slow
def test_collectives_on_tensors_in_the_users_interpreter_beside_its_protobuf_and_grpcio(product):
    source = f"""
        import grpc, google.protobuf.struct_pb2, ssl, torch
        from collectives import Member, main
        grpc.server(None).add_insecure_port("127.0.0.1:0")
        assert __import__("sys").executable == {sys.executable!r}
    """
    shutil.copy(DRIVERS / "collectives.py", product.folder)
    write_actor_job(product, source, slots=3, interpreter=sys.executable)
    assert "all checks have passed" in product.run("arguments.tensors=true").stdout


def test_another_release_of_pytorch_is_refused_for_collectives(product):
    product.write("torch.py", "__version__ = '1.13.1'\nTensor = None")
    write_actor_job(product, STEPPING, env={"PYTHONPATH": str(product.folder)})
    assert re.search(r"need PyTorch 2\.\d+ or none, .* has 1.13.1", product.run(status=1).stderr)


def test_an_exception_that_nobody_catches_names_the_rank_and_the_line(product):
    source = """
        class Divider(rankherd.Actor):
            def divide(self):
                return 1 / (self.rank - 1)

        def main(job):
            job.spawn("gang", Divider).all.divide().get()
    """
    write_actor_job(product, source)
    said = product.run(status=1).stderr
    error = product.only_error()
    assert (error["kind"], labels(error["culprits"])) == ("ACTOR_EXCEPTION", {"gang/1"})
    assert f"division by zero (train.py:{line_of(product, '1 /')})" in error["summary"]
    assert "return 1 / (self.rank - 1)" in said and "_runtime" not in said
    assert "job.spawn(" in error["evidence"]["caller_traceback"]


HANGS = {
    "holding the GIL": (
        "def",
        "ctypes.PyDLL(None).pthread_join(ctypes.c_ulong(other.ident), None)",
    ),
    "in a thread": ("def", "other.join()"),
    "awaiting": ("async def", "await asyncio.Event().wait()"),
    "blocking the loop": ("async def", "other.join()"),
}


@pytest.mark.parametrize("how", cases(HANGS, ["holding the GIL", "awaiting"]))
def test_a_hang_names_the_rank_and_shows_its_python_stack(product, how):
    keyword, statement = HANGS[how]
    source = f"""
        import asyncio, ctypes, threading

        def idle():
            threading.Event().wait(1000)

        class Sleeper(rankherd.Actor):
            {keyword} work(self):
                if self.rank == 1:
                    other = threading.Thread(target=idle)
                    other.start()
                    {statement}

        def main(job):
            job.spawn("gang", Sleeper).all.work().get()
    """
    write_actor_job(product, source, timeouts={"progress": "3s"})
    said = product.run(status=1).stderr
    error = product.only_error()
    assert (error["kind"], labels(error["culprits"])) == ("WORKER_HUNG", {"gang/1"})
    assert f'train.py", line {line_of(product, statement)} in work' in said
    if how == "in a thread":
        assert f"line {line_of(product, 'wait(1000)')} in idle" in error["evidence"]["stack"]


def test_slow_work_that_says_so_is_no_hang(product):
    source = """
        import asyncio, time

        def advance():
            for _ in range(40):
                time.sleep(0.1)
                rankherd.report_progress()

        class Slow(rankherd.Actor):
            def work(self):
                with rankherd.waiting("resting", 100):
                    time.sleep(4)
                advance()

            async def await_work(self):
                with rankherd.waiting("resting", 100):
                    time.sleep(4)
                await asyncio.get_running_loop().run_in_executor(None, advance)

            def idle(self):
                pass

        def main(job):
            gang = job.spawn("gang", Slow)
            rankherd.get([gang[0].work(), gang[1].await_work(), gang[1].idle()])
            job.say("both have returned")
    """
    write_actor_job(product, source, timeouts={"progress": "3s"})
    assert "both have returned" in product.run().stdout


DRILLS = {
    "crash": "WORKER_CRASHED",
    "exception": "ACTOR_EXCEPTION",
    "hang": "WORKER_HUNG",
    "oom": "OUT_OF_MEMORY",
    "skip_collective": "COLLECTIVE_MISMATCH",
    "wrong_shape": "COLLECTIVE_MISMATCH",
}
TARGETS = [(drill, "gang/1") for drill in DRILLS]


@pytest.mark.parametrize(
    ("drill", "actor"),
    cases([*TARGETS, *((drill, "driver/0") for drill in list(DRILLS)[:4])], TARGETS[3:5]),
)
@pytest.mark.slow
def test_each_drill_names_its_actor(product, drill, actor):
    write_actor_job(product, STEPPING, slots=3)
    timeout = ["timeouts.progress=5s"] if drill == "hang" else []
    product.run(*timeout, "--inject", f"{drill}:{actor}@2", status=1)
    error = product.only_error()
    assert (error["kind"], labels(error["culprits"]), error["step"]) == (DRILLS[drill], {actor}, 2)


def test_a_crash_shows_the_python_stack(product):
    source = """
        import ctypes

        class Reader(rankherd.Actor):
            def read(self):
                ctypes.string_at(0)

        def main(job):
            job.spawn("gang", Reader)[1].read().get()
    """
    write_actor_job(product, source)
    assert (
        f'train.py", line {line_of(product, "string_at")} in read' in product.run(status=1).stderr
    )
    assert product.only_error()["kind"] == "WORKER_CRASHED"


@pytest.mark.slow
def test_survivors_inherit_their_state_and_the_code_is_that_of_the_start(product):
    edits = STEPPING.replace("gang = job", "open('train.py', 'w').close(); gang = job")
    write_actor_job(product, edits, recovery={"max_restarts": 1})
    product.run("--inject", "crash:gang/1@3")
    # Rank 0 had begun its third call.
    assert [(m["attempt"], m["first"], m["second"]) for m in product.metrics()] == [
        (1, 4, 1),
        (1, 5, 2),
        (1, 6, 3),
    ]


def result_of_example(folder):
    losses = [line["loss"] for line in read_lines(folder / "metrics.jsonl")]
    return losses, (folder / "weights.pt").read_bytes()


@pytest.mark.cpu_flavour
@pytest.mark.slow
def test_the_pytorch_example_survives_a_crash_with_the_undisturbed_result(product):
    product.job = EXAMPLES / "data_parallel.yaml"
    job = ["device=cpu", "steps=8"]
    product.call("run", product.job, *job, "--out", product.folder / "undisturbed")
    product.run(*job, "--inject", "crash:trainers/0@5")
    assert product.only_error()["recovery"]["steps_lost"] == 0
    assert result_of_example(product.out) == result_of_example(product.folder / "undisturbed")


@pytest.mark.full
@pytest.mark.cpu_flavour
@pytest.mark.parametrize("victim", ["trainers", "driver"])
def test_the_pytorch_example_survives_a_kill_at_any_moment(product, victim):
    job = ["run", EXAMPLES / "data_parallel.yaml", "device=cpu", "steps=1000", "--out"]
    product.call(*job, product.folder / "undisturbed", patience=600)
    process = product.start(*job, product.out)
    product.env["RANKHERD_CONTROLLER"] = process.stdout.readline().split()[3].rstrip(",")
    wait_for(lambda: finished_steps(product) > 0)
    # While its processes are stopped, the job cannot finish before the kill.
    for other in (stopped := product.job_processes()):
        other.send_signal(signal.SIGSTOP)
    os.kill(product.pid_of(victim), signal.SIGKILL)
    for other in stopped:
        with contextlib.suppress(psutil.NoSuchProcess):
            other.send_signal(signal.SIGCONT)
    product.finish(process, patience=600)
    error = product.only_error()
    assert labels(error["culprits"]) == {f"{victim}/0"}
    losses, weights = result_of_example(product.out)
    assert (losses, weights) == result_of_example(product.folder / "undisturbed")
    assert len(losses) == 1000 and losses[-1] < losses[0] / 5


@pytest.mark.parametrize(
    ("source", "override", "complaint"),
    [
        ("def main(job)\n    pass", "steps=1", "SyntaxError"),
        ("import not_installed", "steps=1", "No module named 'not_installed' (train.py:2)"),
        ("def run(job): pass", "steps=1", "has no function 'main'; it has run"),
        ("def main(): pass", "steps=1", "main must take one argument"),
        ("async def main(job): pass", "steps=1", "without `async`"),
        ("def main(job): job.training", "steps=1", "the job has no `model`"),
        ("", "driver=absent.py:main", "driver: there is no Python file"),
        ("", "driver=train.py", "name a function in it"),
        ("", "interpreter=./absent", "interpreter: there is no program"),
        ("", "workers.0.program=/bin/true", "does not go with a driver in Python"),
    ],
)
def test_a_mistake_in_the_job_is_named(product, source, override, complaint):
    write_actor_job(product, source)
    assert complaint in product.run(override, status=2).stderr


@pytest.mark.slow
def test_a_failure_of_bequeath_is_not_taken_for_a_lack_of_state(product):
    source = STEPPING.replace(
        "self):\n            return self.calls", "self):\n            self.cals"
    )
    write_actor_job(product, source, recovery={"max_restarts": 1})
    said = product.run("--inject", "crash:gang/1@2", status=1).stderr
    assert "bequeath() has failed" in said and "no attribute 'cals'" in said


def test_nothing_is_lost_when_the_driver_ends(product):
    source = """
        import atexit, pathlib, sys, time
        notes = open("notes", "w")

        class Saver(rankherd.Actor):
            def save(self, name):
                time.sleep(0.5)
                pathlib.Path(name).touch()

        def main(job):
            gang = job.spawn("gang", Saver)
            gang[0].save("saved")
            gang[1].save("absent/saved")
            atexit.register(notes.write, " and after")
            notes.write("during")
            sys.exit(0)
    """
    write_actor_job(product, source)
    assert re.search("warning: .* gang/1 failed in save: FileNotFound", product.run().stdout)
    assert (product.folder / "saved").exists()
    assert (product.folder / "notes").read_text() == "during and after"


def test_submit_ships_the_code_to_nodes_that_cannot_see_it(product):
    if not may_mount():
        pytest.skip("needs the right to mount")
    code = product.folder / "code"
    code.mkdir()
    source = """
        import pathlib, numpy as np
        from neighbour import FACTOR

        class Scaler(rankherd.Actor):
            def scale(self, array):
                return array * FACTOR * int((pathlib.Path(__file__).parent / "n.txt").read_text())

        def main(job):
            found = job.spawn("gang", Scaler).all.scale(np.arange(200_000)).get()
            assert all(np.array_equal(own, np.arange(200_000) * 15) for own in found)
            assert job.locate("n.txt").read_text() == "5"
    """
    write_actor_job(product, source, files=["n.txt"])
    (code / "neighbour.py").write_text("FACTOR = 3")
    (code / "n.txt").write_text("5")
    for name in ("train.py", "job.yaml"):
        (product.folder / name).rename(code / name)
    product.job = code / "job.yaml"
    cluster = Cluster(product, agents=())
    for name in ("n0", "n1"):
        cluster.start_agent(name, hidden=code)
    cluster.await_nodes(2)
    assert cluster.await_end(cluster.submit())["state"] == "SUCCEEDED"
    assert not [path for path in product.out.rglob("*") if path.is_symlink()]


def test_the_stub_has_the_packages_names():
    stub = ast.parse((ROOT / "python/rankherd/__init__.pyi").read_text())
    exported = {line.names[0].name: line.module for line in stub.body}
    assert exported == {name: getattr(rankherd, name).__module__ for name in rankherd.__all__}


def test_each_example_has_under_80_lines():
    lengths = [len(path.read_text().splitlines()) for path in EXAMPLES.glob("*.py")]
    assert len(lengths) == 4 and max(lengths) < 80


@pytest.mark.slow
def test_the_guide_for_ray_users_runs(product):
    page = (ROOT / "docs/python.md").read_text()
    blocks = re.findall(r"^```(\w+)\n# (\S+)\n(.*?)^```", page, re.MULTILINE | re.DOTALL)
    assert len(blocks) == len(re.findall(r"^```(python|yaml)", page, re.MULTILINE)) > 0
    product.job.unlink()
    for _, name, text in blocks:
        with (product.folder / name).open("a") as file:
            file.write(text)
    (commands,) = re.findall(r"^```sh\n(.*?)^```", page, re.MULTILINE | re.DOTALL)
    *_, crashed = (product.call(*line.split()[1:], "device=cpu") for line in commands.splitlines())
    assert "WORKER_CRASHED in step 2" in crashed.stdout + crashed.stderr
