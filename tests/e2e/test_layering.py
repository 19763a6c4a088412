"""The tree keeps the shape that docs/architecture.md gives it."""

import re

from product import ROOT

LAYERS = [
    ["include"],
    ["common"],
    ["plan"],
    ["storage"],
    ["scheduler", "collectives", "client"],
    ["training"],
    ["controller", "agent", "worker", "driver"],
    ["cli"],
]
LISTS = ("reward", "workers")
LEVELS = {folder: level for level, folders in enumerate(LAYERS) for folder in folders}


def includes(folder):
    paths = [path for path in (ROOT / folder).rglob("*") if path.suffix in (".h", ".cc")]
    assert paths
    return [
        (p, name) for p in paths for name in re.findall(r'#include [<"](.+)[>"]', p.read_text())
    ]


def test_a_folder_uses_only_those_above_it():
    for folder, level in LEVELS.items():
        for path, name in includes(folder):
            used = name.split("/")[0]
            assert used == folder or LEVELS.get(used, -1) < level, f"{path} includes {name}"


def test_public_headers_show_no_internal_message():
    assert not [name for _, name in includes("include") if re.match("rankherd/(wire|stored)", name)]


def test_only_model_code_and_collectives_use_libtorch():
    without = [*LEVELS.keys() - {"worker", "collectives"}, "worker/runtime", "worker/reward"]
    for folder in without:
        for path, name in includes(folder):
            assert not re.match("ATen/|c10/|torch/|cuda|nccl|collectives/", name), path


def test_the_grpo_driver_and_the_examples_use_only_public_headers():
    for folder in ("driver", "examples"):
        for path, name in includes(folder):
            top = name.split("/")[0]
            assert top == folder or top not in LEVELS, f"{path} includes {name}"
            assert not re.match("rankherd/(wire|stored)", name), path
            assert "internal::" not in path.read_text(), path


def schema_keys(message="JobSpec", prefix=""):
    """Each key that has no keys under it, with its default."""
    schema = (ROOT / "proto/rankherd/v1/job.proto").read_text()
    body = re.search(rf"message {message} {{(.*?)\n  (}}|message )", schema, re.DOTALL)[1]
    for kind, name, options in re.findall(r"(\S+) (\w+) = \d+([^;]*);", body):
        if f"message {kind} {{" in schema:
            yield from schema_keys(kind, prefix + name + (".N." if name in LISTS else "."))
        elif not re.search(f'(continued|json)_in: "{name}"', schema):
            yield prefix + name, next(iter(re.findall(r'default: "(.*?)"', options)), None)


def test_the_job_reference_has_the_schemas_keys_and_defaults_and_no_others():
    section = (ROOT / "docs/jobs.md").read_text().split("\n## Keys\n")[1].split("\n## ")[0]
    rows = re.findall(r"^\| (`.*?) \|(.*?)\|", section, re.MULTILINE)
    documented = {key: cell for keys, cell in rows for key in re.findall("`(.*?)`", keys)}
    keys = {k: v for k, v in schema_keys() if not k.startswith("reference.parallel.")}
    assert set(documented) == {*keys, *LISTS, "reference.parallel"}
    for key, default in keys.items():
        if default is not None and not key.startswith("resources."):
            assert default.replace(".0e", "e") in re.split("[ `,]", documented[key]), key
