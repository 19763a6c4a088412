"""How a peer's script gives its results to bench/peer.py."""

import json
import os
from pathlib import Path


def hand_back(**results: object) -> None:
    Path(os.environ["PEER_RESULTS"]).write_text(json.dumps(results))
