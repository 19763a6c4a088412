"""The token, TLS, and the limits on what a stranger can make the controller do."""

import contextlib
import ipaddress
import json
import re
import socket
import ssl
import stat
import subprocess
from urllib.parse import urlsplit

import psutil
import pytest
from product import TOKEN, Cluster, fetch, tool, wait_for


def make_certificate(folder, name, host="IP:127.0.0.1"):
    """As docs/clusters.md#several-machines does it."""
    certificate, key = folder / f"{name}.pem", folder / f"{name}.key"
    request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=rankherd"
    names = ["-addext", f"subjectAltName={host}"]
    command = [tool("openssl"), *request.split(), *names, "-out", certificate, "-keyout", key]
    subprocess.run(command, check=True, capture_output=True)
    return certificate, key


def test_every_route_but_health_and_assets_needs_the_token(cluster, product):
    job = product.call("submit", product.job, "steps=1", "--wait").stdout.strip()
    view_key = product.call("dashboard").stdout.strip().partition("key=")[2]
    guarded = ["/api/status", "/metrics", f"/api/jobs/{job}", f"/api/jobs/{job}/log?actor=driver/0"]
    for path in guarded:
        assert [fetch(cluster.dashboard + path, key)[0] for key in (TOKEN, view_key)] == [200, 200]
    for path in [
        *guarded,
        "/absent",
        "/assets/../api/status",
        "/assets/%2e%2e/store.cc",
        "/healthz/",
    ]:
        for key in (None, "wrong", TOKEN[:-1], TOKEN + "x"):
            for method in ("GET", "POST", "DELETE"):
                assert fetch(cluster.dashboard + path, key, method)[0] == 401
    for path in ("/healthz", "/", "/assets/app.js"):
        assert fetch(cluster.dashboard + path, None)[0] == 200
    assert fetch(cluster.dashboard + "/api/jobs/absent")[0] == 404
    assert (
        json.loads(fetch(cluster.dashboard + "/api/status")[1])["jobs"] == product.status()["jobs"]
    )


def test_commands_and_agents_need_the_token(cluster, product):
    del product.env["RANKHERD_TOKEN"]
    assert "the token was refused" in product.call("status", status=1).stderr
    assert "the token was refused" in product.finish(cluster.start_agent("n2"), status=1).stderr
    assert stat.S_IMODE((product.folder / "config/rankherd/token").stat().st_mode) == 0o600


def test_neither_the_token_nor_a_secret_is_in_any_log_or_file(cluster, product):
    product.env["HF_TOKEN"] = secret = "hf_not-for-any-disk"
    said = product.run("env={HF_TOKEN: null}", "steps=1").stdout
    failing = ["env={HF_TOKEN: null}", "--inject=crash:policy/0@1", "--wait"]
    said += product.call("submit", product.job, *failing, status=1).stderr
    cluster.submit("env={HF_TOKEN: null}", "policy.parallel.dp=3", out=product.folder / "queued")
    said += product.call("status", "--json").stdout + product.call("dashboard").stdout
    for process in [cluster.controller, *cluster.agents.values()]:
        process.kill()
        said += process.stderr.read()
    files = [path.read_bytes() for path in product.folder.rglob("*") if path.is_file()]
    assert len(files) > 15
    for private in (TOKEN, secret):
        assert private not in said
        assert not any(private.encode() in contents for contents in files)
    assert stat.S_IMODE((cluster.state / "controller.db").stat().st_mode) == 0o600


def test_everything_listens_on_loopback(product):
    product.start_endless_run("policy.parallel.dp=2")
    listening = [
        ipaddress.ip_address(connection.laddr.ip.removeprefix("::ffff:"))
        for process in product.processes()
        for connection in process.net_connections()
        if connection.status == psutil.CONN_LISTEN
    ]
    assert len(listening) >= 5
    assert all(address.is_loopback for address in listening)


@pytest.mark.parametrize("flag", ["--listen", "--dashboard"])
def test_leaving_loopback_without_tls_needs_a_flag(product, flag):
    refused = product.call("controller", f"{flag}=0.0.0.0:0", status=2)
    assert "--insecure" in refused.stderr


def test_a_job_runs_with_tls_to_the_controller_the_dashboard_and_each_worker(product):
    certificate, key = make_certificate(product.folder, "head")
    product.env |= {
        "RANKHERD_TLS_CERT": str(certificate),
        "RANKHERD_TLS_KEY": str(key),
        "RANKHERD_TLS_CA": str(certificate),
    }
    cluster = Cluster(product)
    job = cluster.submit_endless()
    trusting = ssl.create_default_context(cafile=certificate)
    assert job in fetch(cluster.dashboard + "/api/status", tls=trusting)[1]
    assert product.call("dashboard").stdout.startswith("https://")

    workers = re.findall(r"listens on (\S+):(\d+)", product.call("logs", job).stdout)
    assert len(workers) == 3
    curious = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    curious.check_hostname, curious.verify_mode = False, ssl.CERT_NONE
    curious.set_alpn_protocols(["h2"])
    for address in workers:
        with curious.wrap_socket(socket.create_connection(address)) as connection:
            assert b"rankherd-worker" in connection.getpeercert(binary_form=True)

    stranger, _ = make_certificate(product.folder, "stranger")
    assert (
        "TLS with the controller" in product.call("status", "--tls-ca", stranger, status=1).stderr
    )
    by_other_name = f"--controller=localhost:{cluster.address.partition(':')[2]}"
    assert "TLS with the controller" in product.call("status", by_other_name, status=1).stderr
    # What is set for the cluster does not get in the way of a run on this machine.
    product.call("run", product.job, "steps=1")
    del product.env["RANKHERD_TLS_CA"]
    assert "pass --tls-ca" in product.call("status", status=1).stderr


def test_a_wrong_certificate_or_key_is_named_at_once(product):
    certificate, key = make_certificate(product.folder, "one")
    _, other_key = make_certificate(product.folder, "other")
    for flags, message in [
        (["--tls-cert", certificate], "go together"),
        (["--tls-cert", key, "--tls-key", key], "one.key holds no certificate"),
        (["--tls-cert", certificate, "--tls-key", certificate], "one.pem holds no private key"),
        (["--tls-cert", certificate, "--tls-key", other_key], "other.key is not the key of"),
        (["--tls-cert", "absent.pem", "--tls-key", key], "absent.pem"),
    ]:
        assert message in product.call("controller", "--listen=:0", *flags, status=2).stderr


def test_the_dashboard_bounds_requests_and_connections(cluster):
    assert fetch(cluster.dashboard + "/" + "x" * 9000)[0] == 414
    assert fetch(cluster.dashboard + "/api/status", "x" * 9000)[0] == 400
    assert fetch(cluster.dashboard + "/api/status", method="POST", body="x")[0] == 405

    address = urlsplit(cluster.dashboard)
    controller = psutil.Process(cluster.controller.pid)
    threads, files = controller.num_threads(), controller.num_fds()
    with contextlib.ExitStack() as idle:
        for _ in range(600):
            idle.enter_context(socket.create_connection((address.hostname, address.port)))
        assert controller.num_threads() < threads + 100
        assert controller.num_fds() < files + 400
        assert len(cluster.product.status()["nodes"]) == 2

    def is_healthy():
        with contextlib.suppress(ConnectionError):
            return fetch(cluster.dashboard + "/healthz", None)[0] == 200

    wait_for(is_healthy)
