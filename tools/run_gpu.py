"""Runs the checks of a GPU in an unpacked bundle. tests/run-gpu starts it."""

import argparse
import contextlib
import importlib.metadata
import importlib.util
import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import uuid
from pathlib import Path
from typing import Any, NamedTuple, TextIO

import psutil

ROOT = Path(__file__).resolve().parents[1]
BUILD = ROOT / "build/site-packages/rankherd/_installation"
PYTORCH = "2.11."
SIMULATED = "SIMULATED_GPUS" in os.environ
TOTAL_SECONDS = 5200 if SIMULATED else 520
"""The checks share this time. What one leaves unused goes to those after it."""
_GRACE_SECONDS = 2
"""The end of a check's time, in which it may report on what it was doing."""
_LOG_TAIL_BYTES = 6000
TESTS_PASSED = r"\[  PASSED  \] [1-9]"
"""GoogleTest exits with 0 if it selects no test, and so may compute-sanitizer after a crash."""


class Check(NamedTuple):
    name: str
    weight: int
    """Its share of the time. In a whole run, this is the least that it gets, in seconds."""
    command: list[str]
    must_print: str = ""
    """A pattern that its output has if it has done its work, whatever its exit status says."""


def program(name: str, tests: str) -> list[str]:
    return [str(BUILD / "bin" / name), f"--gtest_filter={tests}"]


def pytest(*tests: str) -> list[str]:
    parallel = len(tests) > 1 or "layout" in tests[0]
    workers = ["-n", "3"] if parallel and importlib.util.find_spec("xdist") else []
    names = [f"tests/e2e/{test}" for test in tests]
    return [sys.executable, "-m", "pytest", "-v", "--durations=0", *workers, *names]


def benchmark(name: str, shape: str, *options: str) -> list[str]:
    """A simulated GPU computes on the host, and gets a tiny model."""
    size = ["tiny", "--cases", "fixed"] if SIMULATED else [shape, "--cases", "wide"]
    return [sys.executable, f"bench/{name}.py", "--device", "cuda", "--shape", *size, *options]


def stages() -> dict[str, list[Check]]:
    """The most informative come first."""
    # Compiling transformers' static cache would take minutes.
    generation = ["--rounds", "2", "--caches", "dynamic", "--profile"]
    step = ["--rounds", "1", "--steps", "2"]
    conformance = ["env", "RANKHERD_DRIVER_TESTS=InDriver/Collectives.*/Nccl_2"]
    conformance += program("cluster_tests", "Jobs.ADriverPassesTheActorAndCollectiveTests")
    doctor = "test_cluster.py::test_doctor_compares_each_gpu_with_the_cpu_and_warns_of_sockets"
    recovery = "test_gpu.py::test_two_ranks_recover_from_a_crash_and_lose_no_step[policy/0]"
    # Without the allocator's cache, each tensor is an allocation whose bounds are checked.
    sanitized = ["env", "PYTORCH_NO_CUDA_MEMORY_CACHING=1"]
    races = []
    if not SIMULATED:  # It needs NVIDIA's driver.
        # Libraries probe CUDA with calls that they expect to fail.
        sanitizer = ["compute-sanitizer", "--error-exitcode=1", "--report-api-errors=no"]
        sanitized += sanitizer
        races = [*sanitizer, "--tool=racecheck", "--kernel-name=kns=rankherd"]
    # Any test on a GPU begins with the trial of every fused kernel.
    attention = "*Ops.Attention*/BFloat16_cuda:*Training.Bf16Gradients*/qwen3_cuda"
    sanitized += program("model_tests", attention)
    races += program("model_tests", "*Ops.TheResidual*/BFloat16_cuda")
    kernels = [sys.executable, "bench/kernels.py", *["--tiny"] * SIMULATED]
    learning = "test_gpu.py::test_one_rank_learns_in_bf16_which_is_the_default"
    layouts = "test_gpu.py::test_a_layout_gives_the_result_of_the_cpu"
    return {
        "model": [Check("model tests", 40, program("model_tests", "*cuda*"), TESTS_PASSED)],
        "kernels": [Check("each kernel beside ATen", 20, kernels)],
        "learning": [Check("a job of one rank", 35, pytest(learning))],
        "speed-0.5b": [
            Check("generation", 50, benchmark("generation", "qwen2.5-0.5b", *generation)),
            Check("step", 60, benchmark("step", "qwen2.5-0.5b", *step)),
        ],
        "speed-7b": [
            Check("generation", 80, benchmark("generation", "qwen2.5-7b", *generation)),
            # With its optimizer and a reference, the whole model takes 150 GB.
            Check("step", 60, benchmark("step", "qwen2.5-7b", "--layers", "6", *step)),
        ],
        "nccl": [
            Check("conformance", 30, conformance, TESTS_PASSED),
            Check("doctor and a recovery", 45, pytest(doctor, recovery)),
        ],
        "layouts": [Check("six layouts", 65, pytest(layouts))],
        "sanitizer": [
            Check("memory accesses", 25, sanitized, TESTS_PASSED),
            Check("races", 10, races, TESTS_PASSED),
        ],
    }


def end_descendants(mark: str) -> None:
    """A check's processes lead sessions of their own, and are known by a variable."""
    for process in psutil.process_iter(["environ"]):
        if (process.info["environ"] or {}).get("RANKHERD_GPU_CHECK") == mark:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()


def report_jobs(folder: Path, log: TextIO) -> None:
    """Adds the errors of a check's jobs to its log, and the end of their processes' logs."""
    for path in sorted([*folder.rglob("errors.jsonl"), *folder.rglob("*.log")]):
        if path.is_file() and (tail := path.read_bytes()[-_LOG_TAIL_BYTES:]):
            print(f"-- {path}\n{tail.decode(errors='replace')}", file=log, flush=True)


def run_check(check: Check, seconds: float, log: TextIO) -> dict[str, Any]:
    print(f"== {check.name}: {shlex.join(check.command)}", file=log, flush=True)
    result: dict[str, Any] = {"name": check.name, "deadline_seconds": round(seconds)}
    if "compute-sanitizer" in check.command and not shutil.which("compute-sanitizer"):
        return result | {"status": "skipped", "reason": "compute-sanitizer is not on PATH"}
    mark = uuid.uuid4().hex
    scratch = Path(tempfile.mkdtemp(prefix="gpu"))
    env = os.environ | {
        "RANKHERD_GPU_CHECK": mark,
        "TMPDIR": str(scratch),
        "RANKHERD_BUILD": str(BUILD),
        "RANKHERD_REQUIRE_GPU": "1",
        "RANKHERD_PEERS": sys.executable,
        "PYTHONPATH": os.pathsep.join([str(ROOT / "tests/e2e"), os.environ.get("PYTHONPATH", "")]),
        "PYTHONUNBUFFERED": "1",
        "HF_HUB_OFFLINE": "1",
    }
    start, first_byte = time.monotonic(), log.tell()
    process = subprocess.Popen(
        check.command, cwd=ROOT, env=env, stdin=subprocess.DEVNULL, stdout=log, stderr=log
    )
    try:
        code = process.wait(seconds - _GRACE_SECONDS)
        output = Path(log.name).read_bytes()[first_byte:]
        passed = code == 0 and re.search(check.must_print.encode(), output)
        result |= {"status": "passed" if passed else "failed", "exit_code": code}
    except subprocess.TimeoutExpired:
        result["status"] = "timed out"
        # pytest prints its failures when it is interrupted. A process that is stuck in the driver
        # may never end, so the wait is short.
        process.send_signal(signal.SIGINT)
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(_GRACE_SECONDS)
    finally:
        end_descendants(mark)
        if result.get("status") != "passed":
            report_jobs(scratch, log)
        shutil.rmtree(scratch, ignore_errors=True)
    return result | {"seconds": round(time.monotonic() - start, 1)}


def describe_host() -> dict[str, Any]:
    query = ["nvidia-smi", "--query-gpu=name,driver_version,memory.total", "--format=csv,noheader"]
    gpus = "unknown"
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        gpus = subprocess.check_output(query, text=True, timeout=5).strip()
    version = subprocess.getoutput(shlex.join([str(BUILD / "bin/rankherd"), "--version"]))
    return {
        "rankherd": version,
        "gpus": "simulated, so no time here says anything of a GPU" if SIMULATED else gpus,
        "cores": len(os.sched_getaffinity(0)),
        "pytorch": importlib.metadata.version("torch"),
    }


def main() -> None:
    every = stages()
    parser = argparse.ArgumentParser("tests/run-gpu", description="Runs the checks of a GPU.")
    parser.add_argument("out", type=Path, help="the folder for summary.json and the logs")
    parser.add_argument("stage", nargs="*", help=f"of {', '.join(every)}; default: all")
    options = parser.parse_args()
    if unknown := [name for name in options.stage if name not in every]:
        parser.error(f"there is no stage {unknown[0]!r}; choose from {', '.join(every)}")
    chosen = {name: every[name] for name in options.stage or every}
    summary = describe_host()
    if not summary["pytorch"].startswith(PYTORCH):
        parser.error(f"the bundle needs PyTorch {PYTORCH}*, and python3 has {summary['pytorch']}")
    options.out.mkdir(parents=True, exist_ok=True)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("run-gpu: terminated"))

    checks = [(stage, check) for stage, own in chosen.items() for check in own]
    results: dict[int, dict[str, Any]] = {}
    end = time.monotonic() + TOTAL_SECONDS
    for stage in chosen:
        (options.out / f"{stage}.log").write_text("")

    def run(index: int, seconds: float) -> None:
        stage, check = checks[index]
        with (options.out / f"{stage}.log").open("a") as log:
            results[index] = {"stage": stage, **run_check(check, max(seconds, 1), log)}
        print(f"{stage}: {check.name}: {results[index]['status']}", flush=True)
        # The summary is written after each check, in case the host is taken away.
        finished = len(results) == len(checks)
        passed = finished and all(r["status"] in ("passed", "skipped") for r in results.values())
        summary.update(finished=finished, passed=passed, checks=list(results.values()))
        (options.out / "summary.json").write_text(json.dumps(summary, indent=1) + "\n")

    weights = [check.weight for _, check in checks]
    for index in range(len(checks)):
        kept = TOTAL_SECONDS * sum(weights[index + 1 :]) / sum(weights)
        run(index, end - kept - time.monotonic())
    # The first checks read the libraries from a cold disk, and had no time to inherit.
    for index, result in list(results.items()):
        left = end - time.monotonic()
        if result["status"] == "timed out" and left > 1.5 * result["deadline_seconds"]:
            run(index, left)
    sys.exit(not summary["passed"])


if __name__ == "__main__":
    main()
