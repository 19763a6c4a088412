"""--resume continues the run that the user means, as it was, and deletes nothing of theirs."""

import json
import shutil

import pytest
import yaml
from outcomes import weights
from product import FIXTURES, read_lines, wait_for

LIGHT = ["grpo.kl_coef=0", "rollout.max_new_tokens=4"]


def saved(product):
    return sorted(path.name for path in (product.out / "checkpoints").iterdir())


@pytest.mark.slow
def test_without_out_it_is_the_run_that_was_started_last(product):
    runs = product.folder / "runs"
    product.call("run", product.job, *LIGHT, "steps=1")
    shutil.copytree(runs / "job", runs / "job-3")
    (runs / "job").rename(runs / "job-2")
    product.call("run", product.job, *LIGHT, "steps=2", "--out", runs / "trial")
    untouched = weights(runs / "job-3/model")
    assert f"resuming {runs / 'trial'}," in product.call("run", product.job, "--resume").stderr
    assert len(read_lines(runs / "trial/metrics.jsonl")) == 3
    assert weights(runs / "job-3/model") == untouched


@pytest.mark.slow
def test_overrides_carry_over_and_the_history_says_what_trained_each_step(product):
    keep = ["checkpoint={every: 1, keep: 1, keep_every: 2}", "optimizer.lr=1e-5"]
    product.run(*LIGHT, *keep, "steps=2", "policy.parallel.dp=2")
    first = (product.out / "job.yaml").read_text()
    product.run("steps=2", "seed=0", "--resume")
    assert (product.out / "job.yaml").read_text() == first
    said = product.run("steps=5", "checkpoint.keep_every=0", "--resume").stderr
    assert "carried over: optimizer.lr=1e-5" in said
    assert "checkpoint.keep_every changes from 2 to 0" in said
    assert [step["actor/lr"] for step in product.metrics()] == [1e-5] * 5
    assert saved(product) == ["step-2", "step-5"]
    periods = {line["first_step"]: line for line in read_lines(product.out / "history.jsonl")}
    settings = {
        k: yaml.safe_load((product.out / v["settings"]).read_text()) for k, v in periods.items()
    }
    assert {k: v["policy"]["parallel"]["dp"] for k, v in settings.items()} == {1: 2, 3: 1}
    assert yaml.safe_load((product.out / "job.yaml").read_text()) == settings[3]


@pytest.mark.slow
def test_a_job_that_is_stopped_before_it_begins_keeps_its_overrides(cluster, product):
    job = cluster.submit(*LIGHT, "optimizer.lr=1e-5", "policy.parallel.dp=9")
    assert "can be resumed" in product.call("cancel", job, "--save").stdout
    product.run("steps=1", "--resume")
    # The overrides of a job that is refused do not carry over.
    product.run("seed=1", "optimizer.lr=0.5", "--resume", status=2)
    product.run("--resume")
    assert [step["actor/lr"] for step in product.metrics()] == [1e-5] * 3


@pytest.mark.slow
def test_an_edit_of_the_runs_own_job_file_is_kept(product):
    product.run(*LIGHT, "steps=1", "optimizer.lr=0.25")
    own = product.out / "job.yaml"
    own.write_text(edited := own.read_text().replace("lr: 0.25", "lr: 0.125  # mine"))
    product.call("run", own, "steps=2", "--resume")
    product.run("--resume")
    assert [step["actor/lr"] for step in product.metrics()] == [0.25, 0.125, 0.125]
    assert (product.out / "history/job.yaml.edited").read_text() == edited


def test_a_refused_job_leaves_a_link_that_is_its_folder(product):
    (product.folder / "real").mkdir()
    product.out.symlink_to("real")
    product.run("data.prompts_per_step=1000", status=2)
    assert product.out.is_symlink()
    assert list(product.out.iterdir()) == []


def test_a_run_without_a_history_keeps_its_settings_too(product):
    product.run(*LIGHT, "steps=1", "optimizer.lr=1e-5")
    shutil.rmtree(product.out / "history")
    (product.out / "history.jsonl").unlink()
    product.run("--resume")
    assert [step["actor/lr"] for step in product.metrics()] == [1e-5] * 3
    assert [line["first_step"] for line in read_lines(product.out / "history.jsonl")] == [1, 2]


@pytest.mark.slow
def test_the_saved_job_file_resumes_its_run_on_another_dp(product):
    product.run("steps=1")
    product.call("run", product.out / "job.yaml", "steps=2", "policy.parallel.dp=2", "--resume")
    assert len(product.metrics()) == 2


@pytest.mark.slow
def test_any_change_in_what_the_model_computes_is_refused(product):
    model = shutil.copytree(FIXTURES / "llama", product.folder / "model")
    product.run(*LIGHT, "steps=1", f"model={model}")

    def last_weight(data):
        return data[:-2] + bytes([data[-2] ^ 1, data[-1]])

    def eps(data):
        return json.dumps({**json.loads(data), "rms_norm_eps": 0.01}).encode()

    def rope(data):
        config = json.loads(data)
        config.get("rope_parameters", config)["rope_theta"] = 123.0
        return json.dumps(config).encode()

    def normalizer(data):
        return json.dumps({**json.loads(data), "normalizer": {"type": "Lowercase"}}).encode()

    for name, change, said in [
        ("tokenizer.json", normalizer, "the tokenizer's rules"),
        ("generation_config.json", lambda _: b'{"eos_token_id": 77}', "end-of-sequence tokens"),
        (max(model.glob("*.safetensors")).name, last_weight, "all of the model's weights"),
        ("config.json", eps, "rms_norm_eps was"),
        ("config.json", rope, "rope was"),
    ]:
        original = (model / name).read_bytes()
        (model / name).write_bytes(change(original))
        assert said in product.run("--resume", status=2).stderr
        (model / name).write_bytes(original)


def test_a_second_job_for_one_folder_is_refused_at_once(cluster, product):
    first = cluster.submit("policy.parallel.dp=9")
    (product.folder / "link").symlink_to(product.out)
    for out in (product.out, "link/"):
        refusal = product.call("submit", product.job, "--resume", "--out", out, status=2)
        assert f"is in use by job {first}" in refusal.stderr


@pytest.mark.slow
def test_a_job_whose_folder_is_used_again_writes_nothing_there(cluster, product):
    job = cluster.submit_endless("recovery.max_restarts=3", "--resume")
    other = product.folder / "other"
    product.call("run", product.job, *LIGHT, "steps=1", "--out", other)
    before = {
        path.relative_to(other): path.read_bytes() for path in other.rglob("*") if path.is_file()
    }
    product.out.rename(product.folder / "gone")
    other.rename(product.out)
    assert "names another driver" in cluster.await_end(job)["error"]["summary"]
    wait_for(lambda: not product.job_processes())
    files = (path for path in product.out.rglob("*") if path.is_file())
    assert {path.relative_to(product.out): path.read_bytes() for path in files} == before


def test_an_export_and_pruning_leave_the_users_files(product):
    product.run(*LIGHT, "steps=1", "checkpoint.keep=1")
    (product.out / "model/eval").mkdir()
    staying = ["model/README.md", "model/eval/results.json"]
    replaced = ["model/model.safetensors", "model/tokenizer_config.json"]
    pruned = ["checkpoints/step-1/config.json.bak", "checkpoints/step-1/score"]
    for name in staying + replaced + pruned:
        (product.out / name).write_text(name)
    said = product.run("--resume").stdout
    assert [(product.out / name).read_text() for name in staying] == staying
    for pattern, names in [("model.earlier", replaced), ("checkpoints/step-1.*.pruned", pruned)]:
        (folder,) = product.out.glob(pattern)
        assert sorted(path.read_text() for path in folder.iterdir()) == names
        assert str(folder) in said


@pytest.mark.slow
def test_going_back_moves_the_later_results_aside(product):
    product.run(*LIGHT, "steps=2", "checkpoint.every=2")
    product.run("steps=4", "optimizer.lr=1e-5", "--resume")
    metrics, samples, model = product.metrics(), product.samples(), weights(product.out / "model")
    result = product.run("steps=2", "--resume-from=2")
    assert str(product.out / "earlier") in result.stdout
    assert "carried over: optimizer.lr=1e-5" in result.stderr
    assert product.metrics() + read_lines(product.out / "earlier/metrics.jsonl") == metrics
    assert product.samples() + read_lines(product.out / "earlier/samples.jsonl") == samples
    assert weights(product.out / "earlier/model") == model
