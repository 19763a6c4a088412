"""The tree keeps the shape that docs/architecture.md gives it."""

import re

from product import ROOT

LAYERS = [
    ["include"],
    ["common"],
    ["plan"],
    ["storage"],
    ["scheduler", "collectives", "client"],
    ["controller", "agent", "worker", "driver"],
    ["cli"],
]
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
    assert not [name for _, name in includes("include") if name.startswith("rankherd/wire")]


def test_only_model_code_and_collectives_use_libtorch():
    without = [*LEVELS.keys() - {"worker", "collectives"}, "worker/runtime", "worker/reward"]
    for folder in without:
        for path, name in includes(folder):
            assert not re.match("ATen/|c10/|torch/|cuda|nccl|collectives/", name), path


def test_the_driver_reaches_actors_through_the_public_headers_alone():
    internal = ("client/", "common/agent_link", "common/rpc")
    used = {name for _, name in includes("driver") if name.startswith(internal)}
    assert used == {"client/builtin_actors.h"}


def schema_keys(message="JobSpec", prefix=""):
    """Each key that has no keys under it, with its default."""
    schema = (ROOT / "proto/rankherd/v1/job.proto").read_text()
    body = re.search(rf"message {message} {{(.*?)\n(  }}|\n  message )", schema, re.DOTALL)[1]
    for kind, name, options in re.findall(r"(\S+) (\w+) = \d+(.*);", body):
        if f"message {kind} {{" in schema:
            yield from schema_keys(kind, prefix + name + (".N." if name == "reward" else "."))
        elif f'continued_in: "{name}"' not in schema:
            yield prefix + name, next(iter(re.findall(r'default: "(.*?)"', options)), None)


def test_the_job_reference_has_the_schemas_keys_and_defaults_and_no_others():
    section = (ROOT / "docs/jobs.md").read_text().split("\n## Keys\n")[1].split("\n## ")[0]
    rows = re.findall(r"^\| (`.*?) \|(.*?)\|", section, re.MULTILINE)
    documented = {key: cell for keys, cell in rows for key in re.findall("`(.*?)`", keys)}
    keys = {k: v for k, v in schema_keys() if not k.startswith("reference.parallel.")}
    assert set(documented) == {*keys, "reward", "reference.parallel"}
    for key, default in keys.items():
        if default is not None and not key.startswith("resources."):
            assert default.replace(".0e", "e") in re.split("[ `,]", documented[key]), key
