"""The runner of the GPU bundle, with shell commands in place of its checks."""

import json
import sys
from pathlib import Path

import psutil
import pytest
import run_gpu
from product import wait_for


@pytest.fixture
def run(tmp_path, monkeypatch):
    def shell(name, script):
        return run_gpu.Check(name, 1, ["sh", "-c", script])

    leave = f"echo $TMPDIR >{tmp_path}/scratch; echo the culprit >$TMPDIR/errors.jsonl"
    hang = f"{leave}; setsid sleep 1000 & echo $! >{tmp_path}/pid; wait"
    stages = {
        "first": [shell("fails", "echo the cause; exit 3"), shell("hangs", hang)],
        "second": [shell("passes", "echo all is well")],
    }
    monkeypatch.setattr(run_gpu, "stages", lambda: stages)
    monkeypatch.setattr(run_gpu, "TOTAL_SECONDS", 6)
    monkeypatch.setattr(run_gpu, "_GRACE_SECONDS", 0.1)
    monkeypatch.setattr(run_gpu, "PYTORCH", "2.")
    monkeypatch.setattr(run_gpu.signal, "signal", lambda *_: None)

    def run(*chosen):
        monkeypatch.setattr(sys, "argv", ["run-gpu", str(tmp_path / "out"), *chosen])
        with pytest.raises(SystemExit) as ending:
            run_gpu.main()
        return ending.value.code

    return run


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_it_goes_on_after_a_failure_and_a_hang_and_leaves_no_process(run, tmp_path):
    assert run() == 1
    summary = json.loads((tmp_path / "out/summary.json").read_text())
    assert [check["status"] for check in summary["checks"]] == ["failed", "timed out", "passed"]
    assert (summary["finished"], summary["passed"]) == (True, False)
    assert "the cause" in (tmp_path / "out/first.log").read_text()
    assert "the culprit" in (tmp_path / "out/first.log").read_text().splitlines()
    assert not Path((tmp_path / "scratch").read_text().strip()).exists()
    wait_for(lambda: is_gone(int((tmp_path / "pid").read_text())))


def test_one_stage_runs_alone_and_an_unknown_one_is_refused(run, tmp_path, capsys):
    assert run("third") == 2
    assert "choose from first, second" in capsys.readouterr().err
    assert run("second") == 0
    assert {path.name for path in (tmp_path / "out").iterdir()} == {"second.log", "summary.json"}


@pytest.mark.parametrize(("count", "status"), [(2, "passed"), (0, "failed")])
def test_a_check_that_ran_no_test_fails_though_it_exits_with_0(tmp_path, count, status):
    command = ["printf", r"[  PASSED  ] %s tests.\n", str(count)]
    with (tmp_path / "log").open("a") as log:
        print("[  PASSED  ] 5 tests.", file=log)  # An earlier check of the stage printed this.
        check = run_gpu.Check("tests", 1, command, run_gpu.TESTS_PASSED)
        assert run_gpu.run_check(check, 60, log)["status"] == status
