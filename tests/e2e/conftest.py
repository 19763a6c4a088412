import json
import os
import shutil

import pytest
import simulated_gpus
import skips
from harm import Network
from product import BINARY, FIXTURES, Cluster, Product, gpu_is_offered


def pytest_collection_modifyitems(items):
    """The C++ suites are the longest tests, so they start first."""
    items.sort(key=lambda item: item.path.name != "test_cpp_suites.py")


def fail_if_the_skip_is_forbidden(report):
    reason = report.longrepr[2].removeprefix("Skipped: ") if report.skipped else None
    if reason and skips.is_forbidden(reason):
        report.outcome, report.longrepr = "failed", f"this skip is not expected: {reason}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return fail_if_the_skip_is_forbidden((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return fail_if_the_skip_is_forbidden((yield))


def pytest_runtest_setup(item):
    if item.get_closest_marker("simulated") and not simulated_gpus.ACTIVE:
        pytest.skip("needs tests/with-simulated-gpus")
    if item.get_closest_marker("cpu_flavour") and BINARY.parents[1].name != "cpu":
        pytest.skip("needs the CPU flavour")
    if item.get_closest_marker("gpu") and not gpu_is_offered():
        assert "RANKHERD_REQUIRE_GPU" not in os.environ, "the build under test finds no GPU"
        pytest.skip("needs a GPU")


@pytest.fixture
def simulation(tmp_path_factory):
    """On simulated GPUs each test has its own counts and faults, and fails on a violation."""
    simulation = simulated_gpus.Simulation(tmp_path_factory.mktemp("gpus"))
    yield simulation
    assert simulation.take_violations() == ""


@pytest.fixture
def product(tmp_path, simulation):
    product = Product(tmp_path)
    product.env["SIMULATED_GPUS_FOLDER"] = str(simulation.folder)
    yield product
    product.close()


@pytest.fixture
def network():
    if not Network.possible():
        pytest.skip("needs iproute2, nftables, and the right to make network namespaces")
    with Network() as network:
        yield network


@pytest.fixture
def isolated(product, network):
    """The product in a namespace that is joined to nothing, for clients that are not ours."""
    product.namespace = network.namespaces["head"]
    return product


@pytest.fixture
def cluster(product):
    return Cluster(product)


@pytest.fixture
def ragged(product):
    """The override for a model whose responses end at all lengths."""
    model = shutil.copytree(FIXTURES / "llama", product.folder / "model")
    (model / "generation_config.json").write_text(json.dumps({"eos_token_id": list(range(2, 40))}))
    return f"model={model}"
