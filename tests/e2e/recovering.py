"""What the tests of recovery share."""

import contextlib
import os
from pathlib import Path

from outcomes import outcome
from product import wait_for

RECOVERS = ["recovery.max_restarts=3", "timeouts.progress=2s", "checkpoint.every=0"]
DP = "policy.parallel.dp=2"
SEPARATE = "placement=separate"


def recoveries(product):
    """The kind, source and count of steps lost of each."""
    return [
        (error["kind"], error["recovery"]["source"], error["recovery"].get("steps_lost", 0))
        for error in product.errors()
    ]


def paced(product):
    """A reward that holds each step up while the file `hold` is there."""
    source = f"""
import os, time
def score(source, text, truth):
    while os.path.exists({str(product.folder / "hold")!r}): time.sleep(0.01)
    time.sleep(0.004)
    return len(text)
"""
    return product.python_reward(source)


def hold_a_step(cluster, job):
    """Returns the file whose removal lets the job go on."""
    wait_for(lambda: cluster.job(job)["step"] >= 2)
    hold = cluster.product.write("hold", "")
    assert cluster.job(job)["state"] == "RUNNING"
    return hold


def undisturbed_on(cluster, *arguments):
    """Its workers have as many threads as the job's had, which those of `run` might not."""
    folder = cluster.product.folder / "undisturbed"
    assert cluster.await_end(cluster.submit(*arguments, out=folder))["state"] == "SUCCEEDED"
    return outcome(folder)


def is_held(job, recoveries):
    done = [error for error in job.get("incidents", []) if "recovery" in error]
    phases = [actor.get("phase") for actor in job.get("actors", []) if actor["role"] == "driver"]
    return len(done) == recoveries and job["state"] == "RUNNING" and phases == ["score"]


def snapshot_files(agent):
    """The paths at which the in-memory files of an agent's process can be opened."""
    found = []
    for link in Path(f"/proc/{agent.pid}/fd").iterdir():
        with contextlib.suppress(OSError):
            if "rankherd-snapshot" in os.readlink(link):
                found.append(link)
    return found


def nodes_of(job, role="policy"):
    return [actor["node"] for actor in job["actors"] if actor["role"] == role]
