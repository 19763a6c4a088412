"""A submitting machine and nodes that do not all see the same files."""

import os
import shutil

import pytest
from harm import may_mount
from product import BINARY, FIXTURES, ROOT, Cluster, read_lines, tool

needs_mounts = pytest.mark.skipif(
    not may_mount(), reason="needs the right to make mount namespaces"
)

REWARD = """
import json, pathlib
from bonus import BONUS
SCALE = json.loads(pathlib.Path(__file__).with_name("scale.json").read_text())
def score(source, text, truth): return SCALE * BONUS if source == "rows" else 0
"""


@pytest.fixture
def laptop(product):
    """A folder with a job's files, and the overrides that use them."""
    folder = product.folder / "my laptop"
    folder.mkdir()
    shutil.copy(ROOT / "examples/data/addition.jsonl", folder / "rows.jsonl")
    (folder / "reward.py").write_text(REWARD)
    (folder / "bonus.py").write_text("BONUS = 3")
    (folder / "scale.json").write_text("2")
    return folder, [
        "steps=1",
        f"data.train={folder}/rows.jsonl",
        f"reward=[{{python: '{folder}/reward.py:score'}}]",
        f"files={folder}/scale.json",
    ]


def test_a_job_takes_its_small_files_along_and_keeps_them_through_a_restart(product, laptop):
    folder, overrides = laptop
    cluster = Cluster(product, agents=[])
    job = cluster.submit(*overrides)
    shutil.rmtree(folder)
    cluster.kill_controller()
    cluster.start_controller(cluster.address)
    cluster.start_agent("n0")
    assert cluster.await_end(job)["state"] == "SUCCEEDED"
    assert product.metrics()[0]["critic/rewards/mean"] == 6
    assert f"{folder}/rows.jsonl" in (product.out / "job.yaml").read_text()
    product.call("cancel", job)
    assert not list((product.folder / "n0").rglob("*.py"))


@needs_mounts
def test_a_laptop_submits_a_model_and_a_run_folder_that_only_the_nodes_see(product, laptop):
    folder, overrides = laptop
    shared = product.folder / "shared"
    shutil.copytree(FIXTURES / "llama", shared / "model")
    (shared / "runs").mkdir()
    cluster = Cluster(product, agents=[])
    cluster.start_agent("n0", hidden=folder)
    cluster.await_nodes(1)

    def submit(model, out, status):
        arguments = [product.job, *overrides, f"model={model}", "--out", out, "--wait"]
        return product.finish(product.start("submit", *arguments, hidden=shared), status).stderr

    assert "made by the nodes" in submit(shared / "model", shared / "runs/first", 0)
    assert read_lines(shared / "runs/first/metrics.jsonl")[0]["critic/rewards/mean"] == 6
    assert "there is no folder" in submit(shared / "modle", shared / "runs/second", 2)
    assert f"node n0 cannot write to {folder}/runs" in submit(
        shared / "model", folder / "runs/third", 2
    )
    assert not (folder / "runs").exists()
    assert len(product.status()["jobs"]) == 1


@needs_mounts
@pytest.mark.parametrize("unseen", ["model", "the run folder"])
def test_a_path_that_one_node_cannot_see_is_named_before_any_worker_starts(product, unseen):
    shared = product.folder / "shared"
    model = shutil.copytree(FIXTURES / "llama", shared / "model")
    cluster = Cluster(product, agents=["n0"])
    cluster.start_agent("n1", hidden=shared)
    cluster.await_nodes(2)
    path, arguments = (
        (model, [f"model={model}"])
        if unseen == "model"
        else (shared / "out", ["--out", shared / "out"])
    )
    result = product.call(
        "submit", product.job, "policy.parallel.dp=2", *arguments, "--wait", status=2
    )
    assert f"{unseen}: node n1 cannot see {path}: No such file" in result.stderr
    assert [actor["role"] for actor in cluster.job(result.stdout.strip())["actors"]] == ["driver"]


@needs_mounts
def test_default_run_folders_that_only_the_nodes_have_do_not_collide(product):
    (product.folder / "runs").mkdir()
    Cluster(product, agents=["n0"])
    for _ in range(2):
        product.finish(
            product.start(
                "submit", product.job, "steps=1", "--wait", hidden=product.folder / "runs"
            )
        )
    assert len(list(product.folder.glob("runs/job-*/model"))) == 2


@pytest.mark.skipif(os.getuid() != 0, reason="needs root, to be two users")
@pytest.mark.slow
def test_the_nodes_make_the_run_folder_if_they_cannot_write_to_the_submitters(product):
    cluster = Cluster(product, agents=[])
    bound_by_modes = ["--bounding-set=-dac_override", BINARY, "agent", "--cpu", "--name=n0"]
    product.start(*bound_by_modes, program=tool("setpriv"))
    cluster.await_nodes(1)
    arguments = ["submit", product.job, "steps=1", "--wait", "--out"]
    product.finish(product.start(*arguments, product.out, umask=0o222))
    assert (product.out / "model").exists()

    (product.folder / "closed").mkdir(mode=0o555)
    refused = product.finish(product.start(*arguments, "closed/out", umask=0o222), status=2)
    assert f"node n0 cannot write to {product.folder}/closed: Permission denied" in refused.stderr


@needs_mounts
@pytest.mark.slow
def test_an_error_that_the_controller_cannot_write_to_the_run_folder_draws_a_warning(
    cluster, product
):
    (product.folder / "runs").mkdir()
    cluster.kill_controller()
    cluster.start_controller(cluster.address, hidden=product.folder / "runs")
    cluster.await_nodes(2)
    said = product.call(
        "submit", product.job, "--inject=crash:policy/0@1", "--wait", status=1
    ).stderr
    assert "warning: the controller cannot open" in said
