"""What a user gets without a checkout: `init`, `--version`, the conda package and the wheel."""

import os
import re
import shutil
import subprocess
import sys

import pytest
import yaml
from product import FIXTURES, ROOT, read_lines, tool

RECIPE = ROOT / "deploy/conda/recipe.yaml"
STARTER = ["addition.jsonl", "job.yaml", "reward.py"]
# Of environments/, what only a checkout's build and tests use.
UNPACKAGED = {"ccache", "mold", "gtest", "gmock"}
BESIDE = """
import grpc, google.protobuf.struct_pb2, ssl, torch
import rankherd

class Summer(rankherd.Actor):
    def total(self):
        grpc.server(None).add_insecure_port("127.0.0.1:0")
        total = self.group.all_reduce(torch.ones(1)).item()
        assert "/envs/bundle-" not in open("/proc/self/maps").read()
        return total

def main(job):
    assert job.spawn("trainers", Summer).all.total().get() == [2, 2]
"""


def test_init_writes_a_job_that_runs(product):
    assert "next: rankherd run first/job.yaml" in product.call("init", "first").stdout
    assert sorted(os.listdir(product.folder / "first")) == STARTER
    product.job = product.folder / "first/job.yaml"
    product.run(f"model={FIXTURES / 'llama'}", "steps=2", "device=cpu")
    assert [line["critic/rewards/unscored"] for line in product.metrics()] == [0, 0]


def test_init_writes_nothing_where_one_of_its_files_is(product):
    before = product.job.read_text()
    assert "job.yaml is already there" in product.call("init", status=2).stderr
    assert os.listdir(product.folder) == ["job.yaml"] and product.job.read_text() == before


def test_the_version_names_a_commit_of_this_repository(product):
    version = yaml.safe_load(RECIPE.read_text())["package"]["version"]
    line = product.call("--version").stdout
    commit = re.fullmatch(rf"rankherd {version}, commit (\w+)(-dirty)?, protocol \d+\n", line)[1]
    if (ROOT / ".git").exists():
        subprocess.run(["git", "cat-file", "-e", commit], cwd=ROOT, check=True)
    else:
        assert commit == "unknown"


@pytest.mark.parametrize("flavour", ["cpu", "cuda"])
def test_the_recipe_has_the_pins_of_the_environments(flavour):
    requirements = yaml.safe_load(RECIPE.read_text())["requirements"]
    *host, choice = requirements["host"]
    chosen = choice["then" if flavour == "cuda" else "else"]
    run = [s["then"] if isinstance(s, dict) else s for s in requirements["run"]]
    specs = [*requirements["build"], *host, *chosen, *run]
    packaged = {spec.replace(".*", "").replace(" >", ">").replace(" ", "=") for spec in specs}
    files = [ROOT / "environments" / f"{name}.txt" for name in ("common", flavour)]
    lines = [line for file in files for line in file.read_text().splitlines()]
    pins = {line for line in lines if line[0] != "#" and line.split("=")[0] not in UNPACKAGED}
    assert pins - packaged == set()


def install(channel, prefix, *others):
    """Returns the start of a command that runs in the new environment."""
    mamba = tool("micromamba")
    channels = ["--override-channels", "--channel", channel, "--channel", "conda-forge"]
    create = [mamba, "create", "--yes", "--quiet", "--prefix", prefix, *channels]
    # The override lets the cuda package install on a machine without a driver.
    env = os.environ | {"CONDA_OVERRIDE_CUDA": "13.0"}
    subprocess.run([*create, "rankherd", *others], env=env, check=True)
    return [mamba, "run", "--prefix", prefix]


@pytest.mark.full
def test_the_cuda_package_learns_on_simulated_gpus(product):
    channel = product.folder / "channel"
    env = os.environ | {"RANKHERD_FLAVOUR": "cuda"}
    subprocess.run([ROOT / "tools/package", channel], env=env, check=True)
    inside = install(channel, product.folder / "env")
    job = [ROOT / "examples/offline.yaml", "policy.parallel.dp=2", "--out", product.out]
    simulation = ROOT / "tests/with-simulated-gpus"
    run = product.start(2, *inside, "rankherd", "run", *job, program=simulation)
    assert "in bf16 on cuda" in product.finish(run, patience=1800).stdout
    assert sum(step["critic/rewards/mean"] for step in product.metrics()[-5:]) / 5 > 0.8


@pytest.mark.full
@pytest.mark.parametrize("source", ["checkout", "git"])
def test_the_package_runs_the_quickstart_and_the_examples_without_its_checkout(product, source):
    def call(*command, **options):
        subprocess.run(command, check=True, **{"cwd": product.folder, **options})

    checkout, channel, prefix = (product.folder / name for name in ("checkout", "channel", "env"))
    call("git", "clone", "--quiet", ROOT, checkout)
    commit = subprocess.check_output(["git", "rev-parse", "HEAD"], cwd=checkout, text=True)[:12]
    call(checkout / "tools/package", channel, *([checkout.as_uri()] if source == "git" else []))
    examples = shutil.copytree(checkout / "examples", product.folder / "examples")
    shutil.rmtree(checkout)

    inside = install(channel, prefix, "gxx=14", "cmake", "ninja")
    assert f"commit {commit}," in subprocess.check_output(
        [*inside, "rankherd", "--version"], text=True
    )

    empty = product.folder / "empty"
    empty.mkdir()
    call(*inside, "rankherd", "init", cwd=empty)
    online = {name: value for name, value in product.env.items() if name != "HF_HUB_OFFLINE"}
    call(*inside, "rankherd", "run", "job.yaml", cwd=empty, env=online)
    rewards = [
        m["critic/rewards/mean"] for m in read_lines(empty / "runs/quickstart/metrics.jsonl")
    ]
    assert len(rewards) == 25 and sum(rewards[-5:]) / 5 > sum(rewards[:5]) / 5 + 0.3

    built = product.folder / "built"
    for name in ("ring", "rejection_sampling"):
        call(*inside, "cmake", "-S", examples / name, "-B", built / name, "-G", "Ninja")
        call(*inside, "cmake", "--build", built / name)
    where = {"RANKHERD_INSTALLED": str(prefix), "RANKHERD_EXAMPLES": str(built)}
    suite = [sys.executable, "-B", "-m", "pytest", "-q", "tests/e2e/test_extending.py"]
    call(*suite, cwd=ROOT, env={**os.environ, **where})


@pytest.mark.full
@pytest.mark.parametrize("source", ["checkout", "git"])
def test_the_wheel_runs_the_starter_job_and_the_python_examples_without_its_checkout(
    product, source
):
    checkout, wheels, venv, empty = (
        product.folder / n for n in ("checkout", "wheels", "venv", "empty")
    )
    subprocess.run(["git", "clone", "--quiet", ROOT, checkout], check=True)
    url = [checkout.as_uri()] if source == "git" else []
    subprocess.run([checkout / "tools/wheel", wheels, *url], check=True)
    examples = shutil.copytree(checkout / "examples", product.folder / "examples")
    shutil.rmtree(checkout)
    subprocess.run([sys.executable, "-m", "venv", venv], check=True)
    subprocess.run(
        [venv / "bin/pip", "install", "--quiet", *wheels.iterdir(), "grpcio", "protobuf"],
        check=True,
    )

    empty.mkdir()
    del product.env["HF_HUB_OFFLINE"]

    def call(*arguments):
        subprocess.run([venv / "bin/rankherd", *arguments], cwd=empty, env=product.env, check=True)

    call("init")
    call("run", "job.yaml", "steps=2")
    for job in (examples / "python").glob("*.yaml"):
        call("run", job, "steps=2")
    assert [len(read_lines(path)) for path in empty.glob("runs/*/metrics.jsonl")] == [2] * 5
    # The process must take nothing from the environment in which the wheel was built.
    (empty / "beside.py").write_text(BESIDE)
    call("run", examples / "python/data_parallel.yaml", "driver=beside.py:main", "--out", "beside")
