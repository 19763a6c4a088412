"""A cluster on two network namespaces that are joined to each other and to nothing else."""

import os
import shutil
import subprocess

import pytest
from replay import replay

HOSTS = {f"rankherd-{os.getpid()}-{n}": f"10.0.0.{n}" for n in (1, 2)}


def ip(command):
    subprocess.run(["ip", *command.split()], check=True)


@pytest.fixture
def hosts():
    first, second = HOSTS
    if not shutil.which("ip") or subprocess.run(["ip", "netns", "add", first]).returncode != 0:
        pytest.skip("needs iproute2, and the right to make network namespaces")
    try:
        ip(f"netns add {second}")
        ip(f"link add eth0 netns {first} type veth peer name eth0 netns {second}")
        for host, address in HOSTS.items():
            ip(f"-n {host} address add {address}/24 dev eth0")
            ip(f"-n {host} link set eth0 up")
            ip(f"-n {host} link set lo up")
        yield first, second
    finally:
        for host in HOSTS:
            subprocess.run(["ip", "netns", "delete", host], check=False)


def test_a_job_trains_across_two_hosts_over_tcp(hosts, product):
    head, other = hosts
    product.env["RANKHERD_CONTROLLER"] = f"{HOSTS[head]}:7470"
    assert "--insecure" in product.finish(product.start("agent", namespace=other), status=2).stderr

    # The agents start first, and wait for their controller.
    agents = [
        product.start("agent", "--insecure", "--cpu", "--name", host, namespace=host)
        for host in hosts
    ]
    product.start("controller", "--listen=0.0.0.0:7470", "--insecure", namespace=head)
    for agent in agents:
        assert any("joined the controller" in line for line in agent.stderr)

    # Namespaces share memory, as real hosts do not.
    job = [product.job, "policy.parallel.dp=2", "env.UCX_TLS=self,tcp", "--out", product.out]
    product.finish(product.start("submit", *job, "--wait", namespace=other))
    assert replay(product.out).grad_norm_error < 1e-3
