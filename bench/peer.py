"""Runs the frameworks that rankherd is compared with."""

import os
import subprocess
import sys

from huggingface_hub import snapshot_download
from product import ROOT

_QUIET = ("HF_HUB_OFFLINE", "HF_DATASETS_OFFLINE", "HF_HUB_DISABLE_TELEMETRY", "DO_NOT_TRACK")


def fetch_model(name: str) -> None:
    snapshot_download(name, allow_patterns=["*.json", "*.txt", "model.safetensors"])


def run_peer(script: str, *arguments: object) -> None:
    """Where it has no network, and has been told to send nothing."""
    command = [os.environ["RANKHERD_PEERS"], "-B", ROOT / "bench/peers" / script, *arguments]
    subprocess.run(
        ["unshare", "--net", "--map-root-user", *map(str, command)],
        env={**os.environ, **dict.fromkeys(_QUIET, "1"), "PYTHONPATH": str(ROOT / "examples")},
        stdout=sys.stderr,
        check=True,
    )
