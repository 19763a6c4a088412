"""TensorBoard, Weights & Biases and traces, read back by the real packages."""

import json
import struct
import sys

import pytest


@pytest.mark.slow
def test_tensorboard_reads_each_step_once_after_a_return_to_a_checkpoint(product):
    reader = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    product.run("steps=4", "checkpoint.every=2")
    product.run("steps=5", "optimizer.lr=0.002", "--resume-from=2")
    events = reader.EventAccumulator(str(product.out / "tensorboard")).Reload()
    metrics = product.metrics()
    assert set(events.Tags()["scalars"]) == set(metrics[0]) - {"step"}
    for name in ("critic/rewards/mean", "actor/lr"):
        assert [(event.step, event.value) for event in events.Scalars(name)] == [
            (step["step"], pytest.approx(step[name])) for step in metrics
        ]


def wandb_records(path):
    """The file is a LevelDB log: blocks of 32 KiB, in which a record may come in pieces."""
    data, at, record = path.read_bytes(), 7, b""
    while at < len(data):
        size, kind = struct.unpack_from("<4xHB", data, at)
        record += data[at + 7 : at + 7 + size]
        at += 7 + size
        at += -at % 32768 if -at % 32768 < 7 else 0
        if kind in (1, 4):
            yield record
            record = b""


def logged_rewards(path):
    from wandb.proto.wandb_internal_pb2 import Record

    items = [item for data in wandb_records(path) for item in Record.FromString(data).history.item]
    wanted = "critic/rewards/mean"
    return [json.loads(item.value_json) for item in items if wanted in (item.key, *item.nested_key)]


@pytest.mark.slow
def test_a_resumed_job_goes_on_with_its_offline_wandb_run(product):
    pytest.importorskip("wandb")
    home = {f"WANDB_{name}_DIR": str(product.folder) for name in ("CACHE", "CONFIG", "DATA")}
    product.env |= {**home, "WANDB_ERROR_REPORTING": "false"}
    # With this, it does not ask a cloud's metadata service where it runs.
    quiet = "{x_disable_stats: true, x_disable_meta: true, x_disable_machine_info: true}"
    job = [f"interpreter={sys.executable}", f"log.wandb={{mode: offline, settings: {quiet}}}"]
    product.run(*job, "steps=2")
    product.run(*job, "--resume")
    files = sorted(product.out.glob("wandb/offline-run-*/*.wandb"))
    assert {file.name for file in files} == {f"run-{(product.out / 'wandb-id').read_text()}.wandb"}
    assert [reward for file in files for reward in logged_rewards(file)] == [
        step["critic/rewards/mean"] for step in product.metrics()
    ]
    tables = [
        json.loads(f.read_text()) for f in product.out.glob("wandb/offline-*/**/samples_*.json")
    ]
    rows = [dict(zip(t["columns"], row, strict=True)) for t in tables for row in t["data"]]
    known = {(s["step"], s["prompt"], s["response"], s["reward"]) for s in product.samples()}
    assert (
        len(rows) == 12
        and {(r["step"], r["prompt"], r["response"], r["reward"]) for r in rows} <= known
    )
    assert product.processes() == []


def test_wandb_without_its_package_is_refused(product):
    assert "has no package wandb" in product.run("log.wandb={mode: offline}", status=2).stderr
    assert not product.out.exists()


@pytest.mark.slow
def test_a_trace_shows_one_step_on_every_rank(product):
    product.run(
        "log.trace_step=2", "placement=separate", "policy.parallel.dp=2", "reference.parallel.dp=1"
    )
    (file,) = product.out.glob("trace-*.json")
    events = json.loads(file.read_text())["traceEvents"]
    names = {event["pid"]: event["args"]["name"] for event in events if event["ph"] == "M"}
    spans = {(names[e["pid"]], e["name"]): e for e in events if e["ph"] == "X"}
    assert {process for process, _ in spans} == {
        "driver",
        "policy/0",
        "policy/1",
        "reference/0",
        "rollout/0",
        "reward/0",
    }
    for inner, phase in [
        (("policy/1", "policy backward"), "train"),
        (("rollout/0", "decode"), "generate"),
    ]:
        outer = spans["driver", phase]
        assert outer["ts"] < spans[inner]["ts"] < outer["ts"] + outer["dur"]
    assert any(name.startswith("wait for") for process, name in spans if process == "policy/0")
