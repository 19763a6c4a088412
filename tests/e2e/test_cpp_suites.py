"""The GoogleTest programs, which run here so that they overlap with the other tests."""

import json
import os
import subprocess

import pytest
import skips
from product import BINARY

SHARDS = {"unit_tests": 1, "model_tests": 1, "cluster_tests": 4}


@pytest.mark.parametrize(
    ("program", "shard"), [(name, shard) for name in SHARDS for shard in range(SHARDS[name])]
)
def test_a_cpp_suite_passes(tmp_path, program, shard):
    report = tmp_path / "report.json"
    sharding = {"GTEST_TOTAL_SHARDS": str(SHARDS[program]), "GTEST_SHARD_INDEX": str(shard)}
    command = [BINARY.with_name(program), "--gtest_brief", f"--gtest_output=json:{report}"]
    status = subprocess.call(command, env=os.environ | sharding)
    assert status == 0

    tests = [
        t for suite in json.loads(report.read_text())["testsuites"] for t in suite["testsuite"]
    ]
    assert any(test.get("result") == "COMPLETED" for test in tests)
    reasons = {s["message"].splitlines()[1] for test in tests for s in test.get("skipped", [])}
    assert not list(filter(skips.is_forbidden, reasons))
