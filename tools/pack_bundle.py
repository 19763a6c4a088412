"""Packs the source and its libraries, apart from PyTorch's: pack_bundle.py PREFIX OUTPUT."""

import fnmatch
import json
import subprocess
import sys
import tarfile
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
LIMIT = 60 << 20
PACKAGES = {
    "c-ares", "cli11", "cpp-httplib", "gmock", "gtest", "icu", "libabseil", "libgcc", "libgrpc",
    "libprotobuf", "libre2-11", "libstdcxx", "libzlib", "nlohmann_json", "libsqlite", "openssl",
    "prometheus-cpp", "re2", "ucc", "ucx", "yaml-cpp",
}  # fmt: skip
WANTED = ["include/*", "lib/*", "share/cmake/*", "bin/protoc*", "bin/grpc_*"]
# UCC serves only host memory here, and these plug-ins would need libraries of their own.
UNWANTED = [
    "lib/uc[cx]/*cuda*", "lib/ucc/*nccl*", "lib/uc[cx]/*_ib*", "lib/ucx/*rdmacm*",
    "lib/ucx/*perftest*", "lib/libuc[cx]*.a", "lib/libprometheus-cpp-pu*",
    # SQLite links three of ICU's libraries.
    "include/unicode/*", "lib/icu/*", "lib/libicuio*", "lib/libicut*",
]  # fmt: skip


def library_files(prefix: Path) -> Iterator[str]:
    records = [json.loads(path.read_bytes()) for path in (prefix / "conda-meta").glob("*.json")]
    files = {record["name"]: record["files"] for record in records}
    for package in sorted(PACKAGES):
        for name in files[package]:
            wanted = any(fnmatch.fnmatch(name, pattern) for pattern in WANTED)
            if wanted and not any(fnmatch.fnmatch(name, pattern) for pattern in UNWANTED):
                yield name


def source_files() -> list[str]:
    listing = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    names = subprocess.check_output(listing, cwd=ROOT, text=True).split("\0")
    return [name for name in names if (ROOT / name).is_file()]


def main() -> None:
    prefix, output = map(Path, sys.argv[1:])
    sources = source_files()
    with tarfile.open(output, "w:gz", compresslevel=6) as bundle:
        for name in sources:
            bundle.add(ROOT / name, f"rankherd/{name}")
        for name in library_files(prefix):
            bundle.add(prefix / name, f"rankherd/deps/{name}")
    size = output.stat().st_size
    print(f"{output}: {size / (1 << 20):.1f} MiB")
    if size > LIMIT:
        sys.exit(f"the bundle is over its limit of {LIMIT >> 20} MiB")


if __name__ == "__main__":
    main()
