"""The tree keeps the shape that docs/architecture.md gives it."""

import re

from product import ROOT

LAYERS = [
    ["include"],
    ["common"],
    ["runtime"],
    ["sharding"],
    ["batch"],
    ["models"],
    ["job", "storage", "results"],
    ["scheduler", "collectives", "agent", "actors"],
    ["training"],
    ["controller", "worker", "recipes", "bindings"],
    ["cli"],
]
LEVELS = {folder: level for level, folders in enumerate(LAYERS) for folder in folders}


def includes(folder):
    paths = [path for path in (ROOT / folder).rglob("*") if path.suffix in (".h", ".cc")]
    assert paths
    return [
        (p, name) for p in paths for name in re.findall(r'#include [<"](.+)[>"]', p.read_text())
    ]


def test_every_folder_with_cpp_code_has_a_layer():
    # These hold no product code.
    others = {"bench", "build", "cmake", "examples", "runs", "tests"}
    folders = {path for path in ROOT.iterdir() if path.name not in others and path.name[0] != "."}
    with_code = {f.name for f in folders if any(p.suffix in (".h", ".cc") for p in f.rglob("*"))}
    assert with_code == set(LEVELS)


def test_a_folder_uses_only_those_above_it():
    for folder, level in LEVELS.items():
        for path, name in includes(folder):
            used = name.split("/")[0]
            assert used == folder or LEVELS.get(used, -1) < level, f"{path} includes {name}"


def test_public_headers_show_no_internal_message():
    assert not [name for _, name in includes("include") if re.match("rankherd/(wire|stored)", name)]


def test_only_model_code_and_collectives_use_libtorch():
    without = [*LEVELS.keys() - {"worker", "collectives", "bindings"}, "worker/reward"]
    for folder in without:
        for path, name in includes(folder):
            assert not re.match("ATen/|c10/|torch/|cuda|nccl|collectives/", name), path


def test_the_recipes_and_the_examples_use_only_public_headers():
    for folder in ("recipes", "examples"):
        for path, name in includes(folder):
            top = name.split("/")[0]
            assert top == folder or top not in LEVELS, f"{path} includes {name}"
            assert not re.match("rankherd/(wire|stored)", name), path
            assert "internal::" not in path.read_text(), path


def test_the_controller_the_agent_and_the_workers_do_not_depend_on_the_job_schema():
    """Otherwise each new job key would rebuild them."""
    schemas = (ROOT / "proto").rglob("*.proto")
    importers = [path.stem for path in schemas if "v1/job.proto" in path.read_text()]
    assert importers == ["run_request"]
    for folder in LEVELS.keys() - {"include", "job", "training", "recipes", "bindings", "cli"}:
        for path, name in includes(folder):
            assert not re.match(r"job/|rankherd/(v1/job|wire/run_request|run|training)\.", name), (
                path
            )
