"""Reads and disturbs the simulated GPUs of one test, as tests/simulated_gpu/simulation.h says."""

import os
import struct
from typing import NamedTuple

ACTIVE = "SIMULATED_GPUS" in os.environ


class Counts(NamedTuple):
    launches: int
    graph_launches: int
    graph_captures: int
    syncs: int
    reserved_bytes: int
    peak_reserved_bytes: int
    pageable_bytes: int
    tf32_products: int
    aborted_communicators: int
    stalled_gathers: int
    captured_kernels: int
    copies: int


class Simulation:
    def __init__(self, folder):
        self.folder = folder

    def counts(self):
        """By process id, for each process that has used a GPU."""
        layout = struct.Struct(f"{len(Counts._fields)}q")
        files = {int(path.stem): path.read_bytes() for path in self.folder.glob("*.counts")}
        return {pid: Counts(*layout.unpack(data)) for pid, data in files.items() if data}

    def total(self, name):
        return sum(getattr(counts, name) for counts in self.counts().values())

    def write(self, name, contents=""):
        """Starts a fault, or describes a GPU to NVML. Removing the returned file ends it."""
        path = self.folder / name
        path.write_text(contents)
        return path

    def take_violations(self):
        path = self.folder / "violations"
        text = path.read_text() if path.exists() else ""
        path.unlink(missing_ok=True)
        return text
