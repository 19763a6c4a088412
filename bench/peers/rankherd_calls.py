"""rankherd's Python side of bench/calls.py. It does what ray_calls.py does."""

import json

import numpy as np
from echoes import ARRAY_BYTES, IN_FLIGHT, Echo, times_a_second

import rankherd


class EchoActor(Echo, rankherd.Actor):
    pass


def main(job: rankherd.Job) -> None:
    one = job.spawn("echo", EchoActor)[0]
    array = np.ones(ARRAY_BYTES // 8, np.int64)
    assert one.total(array).get() == len(array)
    figures = {
        "one_at_a_time": times_a_second(lambda: one.echo(1).get()),
        "pipelined": IN_FLIGHT
        * times_a_second(lambda: rankherd.get([one.echo(1) for _ in range(IN_FLIGHT)])),
        "array": times_a_second(lambda: one.total(array).get()),
    }
    (job.folder / "figures.json").write_text(json.dumps(figures))
