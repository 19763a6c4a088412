"""Runs clang-tidy on every translation unit of a finished build: tidy.py BUILD CACHE NINJA.

A unit that passed is skipped until its command, its files or the checks change.
"""

import fcntl
import hashlib
import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


class Tidy:
    def __init__(self, build: Path, cache: Path, ninja: Path) -> None:
        self._build = build
        self._cache = cache
        self._ninja = ninja

    def fingerprint(self, unit: dict[str, str]) -> str:
        target = os.path.relpath(self._build / unit["output"], self._build)
        listing = subprocess.check_output([self._ninja, "-C", self._build, "-t", "deps", target])
        paths = [
            (self._build / line.strip()).resolve() for line in listing.decode().splitlines()[1:]
        ]
        ours = sorted(path for path in paths if path.is_relative_to(ROOT) and path.is_file())
        if not ours:
            sys.exit(f"{target} has not been built")
        # Files outside the checkout are pinned by the environments' paths, which name their specs.
        digest = hashlib.sha256(f"{shutil.which('clang-tidy')} ".encode())
        digest.update(unit["command"].replace(str(ROOT), "").encode())
        for path in [ROOT / ".clang-tidy", *ours]:
            digest.update(path.read_bytes())
        return digest.hexdigest()

    def check(self, unit: dict[str, str], fingerprint: str) -> bool:
        stamp = self._cache / fingerprint
        if stamp.exists():
            return True
        command = ["clang-tidy", "--quiet", f"-p={self._build}", unit["file"]]
        result = subprocess.run(command, capture_output=True, text=True, check=False)
        if result.returncode != 0:
            print(result.stdout + result.stderr, flush=True)
            return False
        stamp.touch()
        return True


def main() -> None:
    build, cache, ninja = map(Path, sys.argv[1:])
    cache.mkdir(parents=True, exist_ok=True)
    units = json.loads((build / "compile_commands.json").read_bytes())
    generated = build / "proto"
    # The kernels' headers are checked in the units that the host's compiler builds.
    written = [
        unit
        for unit in units
        if not unit["file"].endswith(".cu") and not Path(unit["file"]).is_relative_to(generated)
    ]
    tidy = Tidy(build, cache, ninja)
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        # Ninja may rewrite its logs whenever it runs, so this takes the same lock as tools/build.
        with (build / ".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            fingerprints = list(pool.map(tidy.fingerprint, written))
        passed = list(pool.map(tidy.check, written, fingerprints))
    print(f"clang-tidy: {sum(passed)} of {len(passed)} units are clean")
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
