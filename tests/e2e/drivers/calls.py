"""A driver that checks calls, futures and values. tests/e2e/test_python_actors.py runs it."""

import asyncio
import contextlib
import dataclasses
import os
import random
import threading
import time
from pathlib import Path

import numpy as np

import rankherd


@contextlib.contextmanager
def raises(kind, text=""):
    caught = []
    try:
        yield caught
    except kind as error:
        assert text in str(error), error
        caught.append(error)
    assert caught, f"it raised no {kind}"


@dataclasses.dataclass
class Point:
    x: int


def segments():
    links = []
    for descriptor in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(OSError):
            links.append(os.readlink(descriptor))
    return sum("rankherd-arrays" in link for link in links)


def backing(array):
    for line in Path("/proc/self/maps").read_text().splitlines():
        low, high = (int(end, 16) for end in line.split()[0].split("-"))
        if low <= array.ctypes.data < high:
            return line


class Adder(rankherd.Actor):
    def __init__(self, start):
        self.total = start
        self.kept = []

    def add(self, n):
        self.total += n + self.rank
        return self.total

    def echo(self, value):
        return value

    def fail_on(self, rank):
        if rank == self.rank:
            raise KeyError("no such thing")

    def unpicklable(self):
        return threading.Lock()

    def run_until_cancelled(self, started):
        Path(started).touch()
        while not self.cancelled():
            time.sleep(0.01)

    def keep(self, array):
        array[0] += self.rank
        self.kept.append(array)

    def sums(self):
        return [int(array.sum()) for array in self.kept]

    def backing(self, array):
        return backing(array)


class Gate(rankherd.Actor):
    def __init__(self):
        self.opened = asyncio.Event()
        self.log = []
        self.background = asyncio.create_task(self.opened.wait())

    async def wait(self, number):
        self.log.append(number)
        try:
            await self.opened.wait()
        except asyncio.CancelledError:
            self.log.append(f"cancelled {number}")
            raise
        return number

    async def fail(self):
        raise SystemExit("it gives up")

    def open(self):
        self.opened.set()

    def read_log(self):
        return self.log


def check_calls(adders):
    assert adders.all.add(2).get() == [7, 8, 9]
    assert adders[2].add(1).get() == 12
    assert adders[:2].add(n=0).get() == [7, 9]
    assert adders.each.echo(["a", Point(1), None]).get() == ["a", Point(1), None]
    assert rankherd.get(one.echo(n) for n, one in enumerate(adders)) == [0, 1, 2]
    assert rankherd.get([]) == [] and rankherd.wait([]) == ([], [])
    with raises(AttributeError, "Adder has no method 'ad'; it has add,"):
        adders.all.ad(1)
    with raises(IndexError, "no rank 3"):
        adders[3]
    with raises(ValueError, "one item for each of the 3 ranks"):
        adders.each.echo([1])
    with raises(TypeError, "only the driver calls actors"):
        adders[0].echo(adders[1])


def check_errors(adders):
    with raises(rankherd.ActorError, "gang/1 failed in fail_on: KeyError") as caught:
        adders.all.fail_on(1).get()
    assert (caught[0].culprits, caught[0].exception) == ([("gang", 1)], "KeyError")
    assert 'raise KeyError("no such thing")' in caught[0].traceback
    with raises(rankherd.ActorError, "cannot pickle"):
        adders[0].unpicklable().get()
    assert adders.all.echo(1).get() == [1, 1, 1]


def check_cancellation(adders, folder):
    before = adders[0].add(0).get()
    running, queued = adders[0].run_until_cancelled(folder / "started"), adders[0].add(100)
    quick = adders[1].echo(1)
    while not (folder / "started").exists():
        time.sleep(0.01)
    assert rankherd.wait([running, quick]) == ([quick], [running])
    assert rankherd.wait([running], timeout=0.01) == ([], [running])
    with raises(TimeoutError):
        running.get(timeout=0.01)
    assert not running.done()
    queued.cancel()
    with raises(rankherd.Timeout, "no reply from gang/0"):
        running.with_deadline(0.01).get()
    with raises(rankherd.Cancelled):
        queued.get()
    assert adders[0].add(0).get() == before


def check_arrays(adders):
    array = np.ones(1 << 17, np.int64)
    assert "rankherd-arrays" in adders[0].backing(array).get()
    # Each rank writes to its own copy, and keeps it while the sender goes on to later ones.
    for value in range(20):
        array[:] = value
        sent = adders.all.keep(array)
        if value < 8:
            sent.get()
    expected = [[value * len(array) + rank for value in range(20)] for rank in range(3)]
    assert adders.all.sums().get() == expected
    assert segments() <= 8

    dice = random.Random(0)
    values = [
        {
            "odd": np.arange(dice.choice([0, 3, 70_001, 300_001]), dtype=np.int16),
            "columns": np.asfortranarray(np.full((301, dice.choice([2, 301])), n, np.float32)),
            "strided": np.arange(100_000 + n)[::2],
            "text": "é" * dice.choice([1, 200_000]),
        }
        for n in range(30)
    ]
    futures = [adders[n % 2].echo(value) for n, value in enumerate(values)]
    for value, found in zip(values, rankherd.get(futures), strict=True):
        assert all(np.array_equal(value[key], found[key]) for key in value)
        assert found["odd"].flags.writeable and found["columns"].flags.aligned


def check_unread_arrays(adders):
    """Neither a dropped result nor a dropped call keeps its shared memory from being used again."""
    array = np.ones(1 << 17, np.int64)
    for _ in range(20):
        adders[0].echo(array)
        blocker, dropped = adders[2].run_until_cancelled(os.devnull), adders[2].echo(array)
        dropped.cancel()
        blocker.cancel()
        adders.all.echo(0).get()
    del dropped
    assert "rankherd-arrays" in adders[0].backing(array).get()
    assert "rankherd-arrays" in backing(adders[0].echo(array).get())


def check_async(job):
    gate = job.spawn(rankherd.GangOptions("gate", slotless_size=1), Gate)[0]
    waits = [gate.wait(number) for number in range(200)]
    assert gate.read_log().get() == list(range(200))
    waits.pop(7).cancel()
    while gate.read_log().get()[-1] != "cancelled 7":
        time.sleep(0.01)
    with raises(rankherd.ActorError, "gate/0 failed in fail: SystemExit: it gives up"):
        gate.fail().get()
    gate.open()
    assert rankherd.get(waits) == [number for number in range(200) if number != 7]


def main(job):
    adders = job.spawn("gang", Adder, start=5)
    check_calls(adders)
    check_errors(adders)
    check_cancellation(adders, job.folder)
    check_arrays(adders)
    check_unread_arrays(adders)
    check_async(job)
    job.say("all checks have passed")
