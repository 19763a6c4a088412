"""The format of the logs, and the variable that sets their level."""

import re

import pytest
from product import full

ENTRY = r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{3}Z (INFO|WARNING|ERROR) \w+\.cc:\d+\] (.*)"


def entries(product, name):
    (log,) = product.out.glob(f"logs/**/{name}.log")
    return [re.fullmatch(ENTRY, line).groups() for line in log.read_text().splitlines()]


@pytest.mark.parametrize("level", ["debug", full("info"), "warning"])
def test_a_job_logs_from_its_level_up_with_times_severities_and_source_lines(product, level):
    settings = [f"env.RANKHERD_LOG_LEVEL={level}", "optimizer.non_finite_steps=2"]
    product.run(*settings, "--inject=non_finite:policy/0@1", status=1)
    logged = entries(product, "policy-0")
    assert ("WARNING", "injecting non_finite") in logged
    assert (("INFO", "policy/0 is ready") in logged) == (level != "warning")
    assert any("policy.backward begins" in text for _, text in logged) == (level == "debug")
    assert "INFO" in dict(entries(product, "agent"))


def test_a_controller_that_logs_only_errors_logs_a_failed_job(product):
    product.env["RANKHERD_LOG_LEVEL"] = "error"
    product.run("--inject=crash:policy/0@1", status=1)
    ((severity, text),) = entries(product, "controller")
    assert severity == "ERROR"
    assert "policy/0" in text


def test_an_unknown_level_is_refused(product):
    assert "is 'warn', but must be" in product.run("env.RANKHERD_LOG_LEVEL=warn", status=2).stderr
    product.env["RANKHERD_LOG_LEVEL"] = "loud"
    assert "RANKHERD_LOG_LEVEL is 'loud', but must be debug" in product.run(status=2).stderr
