"""Saving, resuming and exporting, on storage that works and on storage that does not."""

import json
import shutil
import signal

import psutil
import pytest
import torch
from outcomes import outcome, undisturbed, weights
from product import BINARY, DEVICES, ENDLESS, FIXTURES, TINY_JOB, Cluster, full, wait_for
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

STORED_RUN = FIXTURES / "run-1"
LIGHT = ["grpo.kl_coef=0", "rollout.max_new_tokens=4"]


def saved(product):
    return sorted(path.name for path in (product.out / "checkpoints").iterdir())


def flip_a_byte(path, at=-9):
    data = bytearray(path.read_bytes())
    data[at] ^= 1
    path.write_bytes(data)


@pytest.fixture
def faults(product):
    """The folder that steers tests/support/faulty_storage.cc."""
    folder = product.folder / "faults"
    folder.mkdir()
    preload = BINARY.with_name("libfaulty_storage.so")
    job = json.loads(product.job.read_text())
    job["env"] = {"LD_PRELOAD": str(preload), "STORAGE_FAULTS": str(folder)}
    product.job.write_text(json.dumps(job))
    return folder


@pytest.mark.parametrize(
    "layout",
    [
        ["policy.parallel.dp=2", "grpo.mini_batch_prompts=2", "precision=bf16"],
        full(["policy.parallel={dp: 2, tp: 2, zero: 1}", "precision=bf16", "policy.offload=true"]),
    ],
    ids=["dp", "sharded"],
)
@pytest.mark.slow
def test_a_job_that_crashed_and_was_resumed_ends_as_if_it_had_not(product, layout):
    # Seven rows, so that steps span epochs.
    rows = [{"prompt": f"What is {n}?"} for n in range(7)]
    job = [*layout, "steps=8", f"data.train={product.write_rows('rows.jsonl', rows)}"]
    product.run(*job, "steps=3")
    product.run(*job, "checkpoint.every=0", "--resume", "--inject=crash:policy/1@6", status=1)
    with (product.out / "metrics.jsonl").open("a") as metrics:
        metrics.write('{"step":6,"critic/rew')
    assert "resumed from the checkpoint of step 3" in product.run(*job, "--resume").stdout
    assert outcome(product.out) == undisturbed(product, *job)


@pytest.mark.parametrize("device", DEVICES)
def test_a_checkpoint_of_two_ranks_goes_on_in_other_layouts(product, device):
    job = [f"model={FIXTURES / 'wide'}", f"device={device}", "log.gradients=true", "--share-gpus"]
    product.run(*job, "policy.parallel={dp: 2, zero: 3}", "checkpoint.every=2")
    first = product.out
    gradient = load_file(first / "gradients/update-3/model.safetensors")
    floor = torch.cat([g.flatten() for g in gradient.values()]).norm() / 1000
    layouts = [
        ["policy.offload=true"],
        ["policy.parallel={dp: 3, zero: 2}", "placement=separate", "reference.parallel.dp=1"],
        ["policy.parallel={tp: 4, sp: true}"],
    ]
    for index, layout in enumerate(layouts):
        product.out = shutil.copytree(first, product.folder / str(index), symlinks=True)
        shutil.rmtree(product.out / "gradients")
        product.run(*job, *layout, "--resume-from=2")
        for name, found in load_file(product.out / "gradients/update-3/model.safetensors").items():
            assert (found - gradient[name]).norm() < 1e-4 * gradient[name].norm().clamp(min=floor)
        # The update is about 1e-3 for each weight, and is that only with the right moments.
        ours, theirs = (load_file(f / "model/model.safetensors") for f in (product.out, first))
        assert torch.cat([(ours[k] - theirs[k]).flatten() for k in ours]).abs().mean() < 1e-6
        assert [name for name in saved(product) if name.endswith(".abandoned")]


@pytest.mark.slow
def test_experts_that_were_saved_in_stages_go_on_divided_among_ranks(product):
    job = [*LIGHT, f"model={FIXTURES / 'qwen3_moe'}", "checkpoint.every=2"]
    product.run(*job, "policy.parallel.pp=2")
    expected = load_file(product.out / "model/model.safetensors")
    product.run(*job, "policy.parallel={dp: 2, ep: 2}", "--resume-from=2")
    found = load_file(product.out / "model/model.safetensors")
    assert torch.cat([(found[k] - expected[k]).flatten() for k in found]).abs().mean() < 1e-6


@pytest.mark.slow
def test_another_model_or_other_data_is_refused_and_nothing_is_touched(product):
    model = shutil.copytree(FIXTURES / "qwen3", product.folder / "model")
    data = product.write("rows.jsonl", '{"prompt": "a"}\n' * 3)
    product.run(f"model={FIXTURES / 'qwen3'}", f"data.train={data}", "steps=1")
    before = (product.out / "job.yaml").read_text(), outcome(product.out)
    moved = [f"model={model}", f"data.train={shutil.copy(data, product.folder / 'moved.jsonl')}"]

    others = [f"model={TINY_JOB['model']}", f"data.train={TINY_JOB['data']['train']}", "seed=1"]
    said = product.run(*others, "--resume", status=2).stderr
    assert "seed was 0, and is 1" in said
    assert "heads 4/1 of 16, vocabulary 300, and is 2 layers" in said
    assert "the count of usable rows was 3, and is 81" in said
    assert "of step 7; the run has 1" in product.run(*moved, "--resume-from=7", status=2).stderr
    tensors = load_file(model / "model.safetensors")
    save_file({name: t * 2 for name, t in tensors.items()}, model / "model.safetensors")
    assert "checksum of the model's weights" in product.run(*moved, "--resume", status=2).stderr
    assert before == ((product.out / "job.yaml").read_text(), outcome(product.out))

    shutil.copy(FIXTURES / "qwen3/model.safetensors", model)
    assert "training for 2 steps" in product.run(*moved, "--resume").stdout


def test_old_checkpoints_go_but_for_every_nth_and_saving_may_go_by_time(product):
    slow = product.python_reward("import time\ndef score(*_): time.sleep(0.02); return 0")
    settings = "checkpoint={every: 0, interval: 1ms, keep: 2, keep_every: 3}"
    product.run(*LIGHT, slow, settings, "steps=8")
    assert saved(product) == ["step-3", "step-6", "step-7", "step-8"]


@pytest.mark.slow
def test_a_damaged_checkpoint_is_named_and_the_one_before_it_is_used(product):
    job = [*LIGHT, "policy.parallel.dp=2", "checkpoint={every: 0, interval: 1h, keep: 9}"]
    for steps in (1, 2, 3):
        product.run(*job, f"steps={steps}", "--resume")
    expected = outcome(product.out)
    damaged = [product.out / "checkpoints/step-3/rank-1.safetensors"]
    damaged.append(product.out / "checkpoints/step-2/manifest.json")
    for path in damaged:
        flip_a_byte(path)
    exported = product.call("export", product.out, "--to", "early")
    assert "step-1 to" in exported.stdout
    assert all(str(path) in exported.stderr for path in damaged)

    assert "resumed from the checkpoint of step 1" in product.run(*job, "--resume").stdout
    for path, error in zip(damaged, product.errors(), strict=True):
        assert error["kind"] == "STORAGE_FAILED"
        assert str(path) in error["summary"]
    assert outcome(product.out) == expected
    assert sum(name.endswith(".damaged") for name in saved(product)) == 2

    for step in (1, 3):
        (product.out / f"checkpoints/step-{step}/rank-0.safetensors").unlink()
    assert "rank-0.safetensors is missing" in product.run(*job, "--resume", status=1).stderr
    assert outcome(product.out) == expected


@pytest.mark.parametrize("stride", [full(1), 13])
@pytest.mark.slow
def test_a_kill_at_any_write_sync_rename_or_removal_leaves_a_whole_checkpoint(
    product, faults, stride
):
    # With snapshots, the checkpoint that the kill interrupts would be written a second time.
    job = [*LIGHT, "checkpoint.keep=1", "recovery.snapshots=false", "--resume"]
    product.run(*job, "steps=1")
    start = shutil.copytree(product.out, product.folder / "start")
    (faults / "operations").unlink()
    product.run(*job, "steps=2")
    operations = (faults / "operations").read_text()
    assert set(operations) == set("wsru")
    versions = {weights(start / "model"): 1, weights(product.out / "model"): 2}

    # A kill comes before its operation, and the first rename commits the new checkpoint.
    commit = operations.index("r") + 1
    firsts = [operations.index(kind) + 1 for kind in "wsru"]
    for number in sorted({*range(1, len(operations) + 1, stride), *firsts, commit + 1}):
        shutil.rmtree(product.out)
        shutil.copytree(start, product.out)
        (faults / "operations").unlink()
        (faults / "kill_at").write_text(str(number))
        product.run(*job, "steps=2", status=1)
        assert product.call("export", product.out, "--to", number).stderr == ""
        assert versions[weights(product.folder / str(number))] == (1 if number <= commit else 2)

    (faults / "kill_at").unlink()
    product.run(*job, "steps=3")
    assert saved(product) == ["step-3"]


@pytest.mark.slow
def test_training_goes_on_through_a_full_disk_within_a_budget(product, faults):
    run = product.start_endless_run(*LIGHT, "checkpoint={every: 1, max_retries: 1000000}")
    assert any(line.startswith("saved step") for line in run.stdout)
    (faults / "full").touch()
    assert any("No space left on device; it will be tried again" in line for line in run.stdout)
    product.call("export", product.out, "--to", "meanwhile")
    (faults / "full").unlink()
    assert any(line.startswith("saved step") for line in run.stdout)
    run.terminate()
    product.finish(run, status=75)
    incident = product.errors()[0]
    assert (incident["kind"], incident["phase"]) == ("STORAGE_FAILED", "checkpoint")
    assert incident["evidence"]["path"] in incident["summary"]

    before = saved(product)
    (faults / "full").touch()
    said = product.run(*LIGHT, ENDLESS, "checkpoint.max_retries=null", "--resume", status=1).stderr
    assert "\nSTORAGE_FAILED" in said
    assert product.errors()[-1]["evidence"]["failures_in_a_row"] == 4
    assert saved(product) == before


def test_lines_that_find_no_room_are_held_and_no_checkpoint_gets_ahead_of_them(product, faults):
    run = product.start_endless_run(*LIGHT, "checkpoint={every: 1, max_retries: 1000000}")
    (faults / "full_lines").touch()
    for _ in range(20):
        assert any("metrics.jsonl: No space left" in line for line in run.stdout)
    newest = max(int(name.partition(".")[0].removeprefix("step-")) for name in saved(product))
    assert newest < product.errors()[0]["step"]
    (faults / "full_lines").unlink()
    run.terminate()
    product.finish(run, status=75)
    steps = [step["step"] for step in product.metrics()]
    assert steps == list(range(1, len(steps) + 1))
    assert f"step-{len(steps)}" in saved(product)


@pytest.mark.slow
def test_steps_whose_lines_cannot_be_written_are_saved_with_them(product, faults):
    (faults / "full_lines").touch()
    assert "saved step 4 for --resume" in product.run(*LIGHT, "steps=5", status=1).stdout
    (faults / "full_lines").unlink()
    product.run("steps=5", "--resume")
    assert outcome(product.out) == undisturbed(product, *LIGHT, "steps=5")


@pytest.mark.slow
def test_slow_storage_holds_up_no_step_and_gets_one_save_at_a_time(product, faults):
    (faults / "held").touch()
    run = product.start_endless_run(*LIGHT, "checkpoint={every: 1, keep: 1000000}")
    assert any(line.split()[1].startswith("20/") for line in run.stdout)
    (draft,) = saved(product)
    assert draft.endswith(".partial")
    (faults / "held").unlink()
    run.terminate()
    product.finish(run, status=75)
    assert "step-2" not in saved(product)
    product.call("export", product.out / "checkpoints/step-1", "--to", "first")
    assert weights(product.folder / "first") == undisturbed(product, *LIGHT, "steps=1")[-1]


@pytest.mark.slow
def test_storage_that_hangs_ends_the_job(product, faults):
    (faults / "held").touch()
    said = product.run(*LIGHT, ENDLESS, "timeouts.io=2s", status=1).stderr
    assert "saving step 10 failed" in said
    assert "has not advanced for" in product.only_error()["summary"]


@pytest.mark.slow
def test_of_two_resumes_at_once_one_is_refused(product):
    product.run("steps=1")
    cluster = Cluster(product)
    run = product.start_endless_run("--resume")
    product.env["RANKHERD_CONTROLLER"] = cluster.address
    second = ["submit", product.job, "--resume", "--out", product.out]
    assert "is in use" in product.call(*second, status=2).stderr
    run.terminate()
    product.finish(run, status=75)

    # Neither controller knows of the other's job, so only the folder's lock is left.
    hold = product.folder / "hold"
    waits = f"import os, time\nwhile not os.path.exists({str(hold)!r}): time.sleep(0.01)\n"
    job = [ENDLESS, product.python_reward(waits + "def score(*_): return 0"), "--resume"]
    submitted = cluster.submit(*job)
    run = product.start("run", product.job, *job, "--out", product.out)
    wait_for(
        lambda: len([p for p in product.job_processes() if "reward_host" in p.cmdline()[-1]]) == 2
    )
    hold.touch()
    wait_for(lambda: run.poll() is not None or "ended" in cluster.job(submitted))
    loser = run.stderr.read() if run.poll() else cluster.job(submitted)["error"]["summary"]
    assert "is in use" in loser


def assert_stopped_at_a_checkpoint(product):
    steps = len(product.metrics())
    assert f"step-{steps}" in saved(product)
    assert product.errors() == []
    return steps


@pytest.mark.parametrize(
    ("sent", "to"),
    [
        (signal.SIGTERM, "all"),
        full(signal.SIGTERM, "run"),
        full(signal.SIGUSR1, "all"),
        (signal.SIGUSR1, "run"),
    ],
)
@pytest.mark.slow
def test_a_signal_saves_the_last_finished_step(product, sent, to):
    reward = product.python_reward("def score(source, text, truth): return len(set(text))")
    job = ["policy.parallel.dp=2", reward]
    run = product.start_endless_run(*job)
    for process in product.processes() if to == "all" else [psutil.Process(run.pid)]:
        process.send_signal(sent)
    assert "--resume goes on" in product.finish(run, status=75).stderr
    assert product.processes() == []
    steps = assert_stopped_at_a_checkpoint(product)
    if (sent, to) == (signal.SIGTERM, "all"):
        product.run(*job, f"steps={steps + 2}", "--resume")
        assert outcome(product.out) == undisturbed(product, *job, f"steps={steps + 2}")


def test_a_whole_cluster_that_gets_sigterm_saves_before_it_goes(cluster, product):
    job = [product.job, ENDLESS, "policy.parallel.dp=2", "--out", product.out]
    submit = product.start("submit", *job, "--wait")
    assert any(line.startswith("step") for line in submit.stderr)
    for process in product.processes():
        process.terminate()
    product.finish(submit, status=75)
    assert_stopped_at_a_checkpoint(product)
    wait_for(lambda: product.processes() == [])


def test_cancel_may_save_first(cluster, product):
    job, waiting = cluster.submit_endless(), cluster.submit(out=product.folder / "waiting")
    for each in (waiting, job):
        assert "CANCELLED, and can be resumed" in product.call("cancel", each, "--save").stdout
        assert cluster.job(each)["resumable"]
    assert_stopped_at_a_checkpoint(product)


@pytest.mark.slow
def test_a_time_limit_saves_and_stops(product):
    slow = product.python_reward("import time\ndef score(*_): return time.sleep(0.02) or 0")
    assert "for time_limit" in product.run(ENDLESS, slow, "time_limit=15s", status=75).stdout
    assert assert_stopped_at_a_checkpoint(product) > 0


def test_a_time_limit_that_start_up_has_used_still_allows_a_step(product):
    product.run(ENDLESS, "time_limit=1ms", status=75)
    assert saved(product) == ["step-1"]


def test_a_finished_run_without_a_checkpoint_is_set_aside(product):
    product.run(*LIGHT, "checkpoint.every=0")
    before = outcome(product.out)
    product.run(*LIGHT, "steps=1", "--resume")
    assert outcome(product.out / "earlier") == before


@pytest.mark.slow
def test_a_file_that_cannot_be_read_is_damage(product):
    product.run(*LIGHT, "steps=1")
    product.run(*LIGHT, "steps=2", "--resume")
    file = product.out / "checkpoints/step-2/rank-0.safetensors"
    file.unlink()
    file.mkdir()
    assert "the checkpoint of step 1" in product.run(*LIGHT, "--resume").stdout
    assert "will be that of step 3" in product.run(*LIGHT, "steps=2", "--resume").stdout


def test_export_writes_through_a_link(product):
    (product.folder / "large-disk").mkdir()
    (product.folder / "link").symlink_to("large-disk")
    product.call("export", STORED_RUN, "--to", "link")
    assert (product.folder / "large-disk/model.safetensors").exists()


def test_a_run_of_format_1_still_opens(product):
    product.call("export", STORED_RUN, "--to", "exported")
    expected = json.loads((STORED_RUN / "expected.json").read_text())
    model, info = AutoModelForCausalLM.from_pretrained(
        product.folder / "exported", output_loading_info=True
    )
    assert not any(info.values())
    assert AutoTokenizer.from_pretrained(product.folder / "exported").chat_template
    assert model.model.norm.weight.tolist() == expected["norm_after_step_2"]
    assert (
        "already holds" in product.call("export", STORED_RUN, "--to", "exported", status=2).stderr
    )

    shutil.copytree(STORED_RUN, product.out)
    product.run(
        f"model={FIXTURES / 'qwen2'}", f"data.train={STORED_RUN / 'rows.jsonl'}", "--resume"
    )
    after = load_file(product.out / "model/model.safetensors")["model.norm.weight"]
    assert after.tolist() == pytest.approx(expected["norm_after_step_3"], abs=1e-5)


@pytest.mark.parametrize("steps", [60, full(200)])
@pytest.mark.slow
def test_with_offload_the_answer_is_the_same_and_memory_stays_flat(product, steps):
    job = [*LIGHT, "grpo.kl_coef=0.1", f"steps={steps}", "policy.parallel={dp: 2, zero: 1}"]
    expected = undisturbed(product, *job)
    offload = ["policy.offload=true", "reference.offload=true"]
    run = product.start_endless_run(*job, *offload, ENDLESS)
    resident = []
    for step in (steps // 4, steps):
        assert any(line.startswith("step") and f" {step}/" in line for line in run.stdout)
        resident.append(psutil.Process(product.pid_of("policy")).memory_info().rss)
    run.send_signal(signal.SIGINT)
    product.finish(run, status=130)
    assert resident[1] - resident[0] < 4 << 20
    metrics = product.metrics()[:steps]
    assert [step["actor/grad_norm"] for step in metrics] == [
        step["actor/grad_norm"] for step in expected[0]
    ]
    assert max(step["perf/memory_gb/held"] for step in metrics) * (1 << 30) < 4096


@pytest.mark.parametrize("stacked", [full(False), True])
def test_a_change_to_any_expert_makes_it_another_model(product, stacked):
    model = shutil.copytree(
        FIXTURES / ("qwen3_vl_moe" if stacked else "qwen3_moe"), product.folder / "model"
    )
    product.run(*LIGHT, f"model={model}", "steps=1")
    tensors = load_file(model / "model.safetensors")
    first = min(name for name in tensors if ".experts." in name)
    tensors[first].view(-1)[0] += 1
    save_file(tensors, model / "model.safetensors")
    said = product.run(*LIGHT, f"model={model}", "--resume", status=2).stderr
    assert "the checksum of the model's weights" in said
