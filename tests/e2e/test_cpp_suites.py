"""The GoogleTest programs, which run here so that they overlap with the other tests."""

import json
import subprocess

import pytest
import skips
from product import BINARY


@pytest.mark.parametrize("program", ["cluster_tests", "model_tests", "unit_tests"])
def test_a_cpp_suite_passes(tmp_path, program):
    report = tmp_path / "report.json"
    status = subprocess.call(
        [BINARY.with_name(program), "--gtest_brief", f"--gtest_output=json:{report}"]
    )
    assert status == 0

    tests = [
        t for suite in json.loads(report.read_text())["testsuites"] for t in suite["testsuite"]
    ]
    assert any(test.get("result") == "COMPLETED" for test in tests)
    reasons = {s["message"].splitlines()[1] for test in tests for s in test.get("skipped", [])}
    assert not list(filter(skips.is_forbidden, reasons))
