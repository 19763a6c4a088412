"""Writes jobs whose driver is Python source."""

import json
import textwrap

from product import ROOT

EXAMPLES = ROOT / "examples/python"


def write_driver(product, source):
    """Returns the override that names it."""
    product.write("train.py", "import rankherd\n" + textwrap.dedent(source))
    return "driver=train.py:main"


def write_actor_job(product, source, slots=2, **keys):
    """Replaces the product's job by one without a model, whose workers are called `gang`."""
    write_driver(product, source)
    job = {"driver": "train.py:main", "device": "cpu", "steps": 3, "recovery": {"max_restarts": 0}}
    job["workers"] = [{"name": "gang", "slots": slots}]
    product.write("job.yaml", json.dumps(job | keys))


def line_of(product, text, name="train.py"):
    lines = (product.folder / name).read_text().splitlines()
    (number,) = (number for number, line in enumerate(lines, 1) if text in line)
    return number
