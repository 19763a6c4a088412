"""A job goes on with the inputs that it started with, whatever becomes of the user's files."""

import json
import os
import shutil

import pytest
from harm import may_mount
from outcomes import outcome, undisturbed
from PIL import Image
from product import BINARY, FIXTURES, Cluster, full, read_lines, wait_for
from transformers import AutoTokenizer

REWARD = """
import os, time
from pathlib import Path
from neighbour import FACTOR

SCALE = int(Path(__file__).with_name("scale.txt").read_text()) if os.environ.get("SCALES") else 1

def score(completions, trainer_state, **_):
    from elsewhere import OFFSET
    while trainer_state.global_step == 2 and os.path.exists(os.environ["HOLD"]):
        Path(os.environ["HOLD"]).with_name("held").touch()
        time.sleep(0.01)
    rubric = Path(__file__).with_name("rubric.txt")
    modulus = 3
    if os.environ.get("READS_RUBRIC"):
        modulus = int(rubric.read_text()) + int(Path("inputs/rubric.txt").read_text())
    return [len(c) % modulus * SCALE * FACTOR + OFFSET for c in completions]
"""
TEMPLATE = "{% for m in messages %}{{ strftime_now('%S') }}{{ m.content }}{% endfor %}:"


def lay_out_inputs(product, template=":{{ messages[0].content }}"):
    """Returns the overrides of a job all of whose inputs are in the folder `inputs`."""
    inputs = product.folder / "inputs"
    shutil.copytree(FIXTURES / "llama", inputs / "model")
    (inputs / "library").mkdir()
    for name, text in {
        "reward.py": REWARD,
        "neighbour.py": "FACTOR = 1.0",
        "library/elsewhere.py": "OFFSET = 0.5",
        "rubric.txt": "3",
        "scale.txt": "2",
        "template.jinja": template,
    }.items():
        (inputs / name).write_text(text)
    for split in ("train", "validation"):
        product.write_rows(f"inputs/{split}.jsonl", [{"prompt": f"{split} {n}"} for n in range(5)])
    return [
        "steps=5",
        "recovery.max_restarts=2",
        "model=inputs/model",
        "data.train=inputs/train*.jsonl",
        "data.validation=inputs/validation.jsonl",
        "data.chat_template=inputs/template.jinja",
        "reward=[{python: 'inputs/reward.py:score'}]",
        f"env={{HOLD: {product.folder / 'hold'}, PYTHONPATH: {inputs / 'library'}}}",
    ]


def damage(weights):
    with weights.open("r+b") as file:
        file.seek(8 + int.from_bytes(file.read(8), "little"))
        file.write(b"\x01\x02\x03")


def edit_all(inputs):
    for name in ("reward.py", "neighbour.py", "library/elsewhere.py"):
        (inputs / name).write_text("raise ValueError('edited')")
    for name in ("rubric.txt", "scale.txt"):
        (inputs / name).write_text("1")
    (inputs / "template.jinja").write_text("edited")
    for name in ("train.jsonl", "train-more.jsonl", "validation.jsonl"):
        with (inputs / name).open("a") as rows:
            rows.write('\n{"prompt": "added"}')
    damage(max(inputs.glob("model/*.safetensors")))
    (inputs / "model").rename(inputs / "moved")


def await_hold(product):
    wait_for((product.folder / "held").exists)


def kill(product, ending):
    next(p for p in product.job_processes() if p.cmdline()[-1].endswith(ending)).kill()


@pytest.mark.parametrize(
    ("change", "victim", "extra"),
    [
        full(edit_all, "rankherd-grpo", ["env.SCALES=1"]),
        (edit_all, "reward_host.py", ["files=[inputs/rubric.txt]", "env.READS_RUBRIC=1"]),
        full(shutil.rmtree, "reward_host.py", []),
        (shutil.rmtree, "rankherd-grpo", []),
    ],
    ids=["driver", "files", "deleted", "deleted for a driver"],
)
@pytest.mark.slow
def test_edits_under_a_running_job_change_nothing(product, change, victim, extra):
    job = [*lay_out_inputs(product), *extra]
    expected = undisturbed(product, *job)
    hold = product.write("hold", "")
    run = product.start("run", product.job, *job, "--out", product.out)
    await_hold(product)
    change(product.folder / "inputs")
    kill(product, victim)
    hold.unlink()
    product.finish(run)
    assert outcome(product.out) == expected


@pytest.mark.slow
def test_a_driver_whose_agent_was_killed_unpacks_the_files_once(product):
    if not may_mount():
        pytest.skip("needs the right to mount")
    job = [*lay_out_inputs(product), f"model={FIXTURES / 'llama'}", "env.PYTHONPATH=/nowhere"]
    inputs = product.folder / "inputs"
    (inputs / "library/elsewhere.py").rename(inputs / "elsewhere.py")
    expected = undisturbed(product, *job)
    hold = product.write("hold", "")
    cluster = Cluster(product, agents=())
    agent = cluster.start_agent("n0", hidden=inputs)
    cluster.await_nodes(1)
    submitted = cluster.submit(*job)
    await_hold(product)
    agent.kill()
    hold.unlink()
    cluster.start_agent("n0", hidden=inputs)
    assert cluster.await_end(submitted)["state"] == "SUCCEEDED"
    assert outcome(product.out) == expected


@pytest.mark.slow
def test_large_weights_that_are_overwritten_end_the_job_with_its_steps_saved(product):
    job = lay_out_inputs(product)
    weights = max(product.folder.glob("inputs/model/*.safetensors"))
    os.truncate(weights, 1 << 31)
    hold = product.write("hold", "")
    run = product.start("run", product.job, *job, "--out", product.out)
    await_hold(product)
    damage(weights)
    kill(product, "rankherd-grpo")
    hold.unlink()
    assert "has been overwritten since the job started" in product.finish(run, status=2).stderr
    assert (product.out / "checkpoints/step-2").exists()


@pytest.mark.parametrize("size", [None, 1 << 31], ids=["copied", "too large to copy"])
@pytest.mark.slow
def test_an_image_that_is_edited_never_changes_the_run(product, size):
    job = [*lay_out_inputs(product), f"model={FIXTURES / 'qwen3_vl'}", "data.chat_template=auto"]
    picture = product.folder / "inputs/picture.png"
    Image.new("RGB", (20, 20), "red").save(picture)
    if size:
        os.truncate(picture, size)
    product.write_rows("inputs/train.jsonl", [{"prompt": "a", "image": "picture.png"}] * 3)
    hold = product.write("hold", "")
    run = product.start("run", product.job, *job, "--out", product.out)
    await_hold(product)
    Image.new("RGB", (20, 20), "blue").save(picture)
    hold.unlink()
    if size:
        assert "picture.png has changed since" in product.finish(run, status=2).stderr
        assert (product.out / "checkpoints/step-3").exists()
    else:
        product.finish(run)
        Image.new("RGB", (20, 20), "red").save(picture)
        assert outcome(product.out) == undisturbed(product, *job)


BUSY_REWARD = """
import multiprocessing, os, subprocess, sys, time
from pathlib import Path

HERE = Path(__file__).resolve().parent
sys.path.insert(0, str(HERE.parent / "library"))
from elsewhere import OFFSET

def one():
    return 1

def score(completions, trainer_state, **_):
    while trainer_state.global_step == 2 and os.path.exists(os.environ["HOLD"]):
        Path(os.environ["HOLD"]).with_name("held").touch()
        time.sleep(0.01)
    (HERE / "seen").mkdir(exist_ok=True)
    with open(HERE / "seen/steps.log", "a") as log:
        print(trainer_state.global_step, file=log)
    (HERE / "draft").write_text(str(trainer_state.global_step))
    os.replace(HERE / "draft", HERE / "latest")
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        listed = int(subprocess.check_output(["cat", HERE / "rubric.txt"]))
        return [pool.apply(one) + OFFSET + listed] * len(completions)
"""


@pytest.mark.slow
def test_a_reward_among_copies_reaches_the_users_folders_and_its_children_run_the_copies(product):
    job = lay_out_inputs(product)
    folder = product.folder / "inputs/rewards"
    folder.mkdir()
    reward = product.write("inputs/rewards/busy.py", BUSY_REWARD)
    rubric = product.write("inputs/rewards/rubric.txt", "2")
    large = product.write("inputs/large.bin", bytes(17 << 20))
    job += [f"reward=[{{python: '{reward}:score'}}]", f"files=[{large}, {rubric}]", "steps=4"]
    job += ["env.PYTHONPATH=/nowhere", "data.prompts_per_step=1", "data.validation=null"]
    hold = product.write("hold", "")
    run = product.start("run", product.job, *job, "--out", product.out)
    await_hold(product)
    reward.write_text(BUSY_REWARD.replace("return 1", "return 10"))
    rubric.write_text("20")
    shutil.rmtree(product.folder / "inputs/library")
    kill(product, "rankherd-grpo")
    hold.unlink()
    product.finish(run)
    assert [step["critic/rewards/mean"] for step in product.metrics()] == [3.5] * 4
    assert set((folder / "seen/steps.log").read_text().split()) == set("0123")
    assert (folder / "latest").read_text() == "3"
    assert not (folder / "draft").exists()


def test_a_file_that_a_reward_reads_at_import_and_then_rewrites_is_not_set_back(product):
    source = """
import os
from pathlib import Path
CACHE = Path(__file__).with_name("cache.txt")
seen = CACHE.read_text().split()
def score(completions, trainer_state, **_):
    seen.append(str(trainer_state.global_step))
    CACHE.with_suffix(".new").write_text(" ".join(seen))
    os.replace(CACHE.with_suffix(".new"), CACHE)
    return [len(c) for c in completions]
"""
    cache = product.write("cache.txt", "mine")
    product.run(
        product.python_reward(source), "recovery.max_restarts=1", "--inject=crash:driver/0@3"
    )
    assert set(cache.read_text().split()) == {"mine", "0", "1", "2"}


def test_a_job_saves_and_exports_after_its_own_folder_was_tidied_away(product):
    job = lay_out_inputs(product)
    hold = product.write("hold", "")
    run = product.start("run", product.job, *job, "--out", product.out)
    await_hold(product)
    shutil.rmtree(next(product.out.glob(".job-*")))
    hold.unlink()
    product.finish(run)
    assert (product.out / "checkpoints/step-5/tokenizer.json").exists()
    assert (product.out / "model/tokenizer.json").exists()


def test_a_driver_that_has_changed_does_not_take_over_in_silence(product):
    driver = product.write("driver", f"#!/bin/sh\nexec {BINARY.with_name('rankherd-grpo')}\n")
    driver.chmod(0o755)
    run = product.start_endless_run(f"driver={driver}", "recovery.max_restarts=1")
    driver.write_text(driver.read_text() + "# edited\n")
    kill(product, "rankherd-grpo")
    assert f"{driver} has changed since the job started" in product.finish(run, status=2).stderr


@pytest.mark.slow
def test_a_run_has_one_date_and_exports_its_templates(product):
    job = lay_out_inputs(product, TEMPLATE)
    extra = product.folder / "inputs/model/additional_chat_templates"
    extra.mkdir()
    (extra / "tool_use.jinja").write_text("tools")
    product.run(*job, "steps=2", "--inject=crash:driver/0@2")
    product.run("steps=4", "--resume")
    prompts = {(sample["row"], *sample["prompt_ids"]) for sample in product.samples()}
    assert len(prompts) == 5
    assert len({period["date"] for period in read_lines(product.out / "history.jsonl")}) == 1
    product.call("export", product.out, "--to", "exported")
    for folder in (product.out / "model", product.folder / "exported"):
        templates = AutoTokenizer.from_pretrained(folder).chat_template
        assert templates == {"default": TEMPLATE, "tool_use": "tools"}


@pytest.mark.slow
def test_a_run_may_start_again_from_its_own_model(product):
    product.run()
    shutil.rmtree(product.out / "checkpoints")
    first = (product.out / "model/model.safetensors").read_bytes()
    product.run(f"model={product.out / 'model'}", "--resume")
    assert (product.out / "earlier/model/model.safetensors").read_bytes() == first
    assert json.loads((product.out / "checkpoints/step-3/config.json").read_text())
