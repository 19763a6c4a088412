"""Runs the frameworks that rankherd is compared with, and compares figures with theirs."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import psutil
from huggingface_hub import snapshot_download
from product import ROOT

_QUIET = ("HF_HUB_OFFLINE", "HF_DATASETS_OFFLINE", "HF_HUB_DISABLE_TELEMETRY", "DO_NOT_TRACK")

KEEP_FREED_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 40)}
"""Spares PyTorch on a CPU most of its page faults, at the price of a little memory."""


def fetch_model(name: str) -> Path:
    return Path(snapshot_download(name, allow_patterns=["*.json", "*.txt", "model.safetensors"]))


def peers_have(package: str) -> bool:
    probe = f"import importlib.util, sys; sys.exit(not importlib.util.find_spec({package!r}))"
    return subprocess.run([os.environ["RANKHERD_PEERS"], "-c", probe], check=False).returncode == 0


def _isolation() -> list[str]:
    """The prefix that leaves a command only loopback. An offline host may have nothing else."""
    if [name for name, state in psutil.net_if_stats().items() if state.isup] == ["lo"]:
        return []
    as_root = ["--map-root-user"] if os.geteuid() != 0 else []
    return ["unshare", "--net", *as_root, sys.executable, str(ROOT / "bench/peers/loopback.py")]


def run_peer(
    script: str,
    *arguments: object,
    python: str = "RANKHERD_PEERS",
    env: Mapping[str, str] | None = None,
) -> Any:
    """Where it has loopback alone, and has been told to send nothing. Returns what it hands back.

    `python` is the variable that names its interpreter.
    """
    command = [os.environ[python], "-B", ROOT / "bench/peers" / script, *arguments]
    with tempfile.NamedTemporaryFile() as results:
        own = {"PYTHONPATH": str(ROOT / "examples"), "PEER_RESULTS": results.name}
        subprocess.run(
            [*_isolation(), *map(str, command)],
            env={**os.environ, **dict.fromkeys(_QUIET, "1"), **own, **(env or {})},
            stdout=sys.stderr,
            check=True,
        )
        return json.loads(results.read() or "null")


def spread(values: Iterable[float], form: str = ".2f") -> str:
    """The median, and the range."""
    ordered = sorted(values)
    return f"{statistics.median(ordered):{form}} ({ordered[0]:{form}} to {ordered[-1]:{form}})"


def ratios(numerators: Iterable[float], denominators: Iterable[float]) -> str:
    return spread(above / below for above, below in zip(numerators, denominators, strict=True))
