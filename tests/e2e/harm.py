"""Faults that come from outside a job: the network, a debugger's grip, and the kernel's limits."""

import contextlib
import ctypes
import http.server
import os
import select
import shutil
import socket
import socketserver
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil


def ip(command):
    subprocess.run(["ip", *command.split()], check=True)


class Network:
    """Namespaces `head`, `n0` and `n1` on one bridge, which is joined to nothing else."""

    ADDRESSES = {"head": "10.0.0.1", "n0": "10.0.0.2", "n1": "10.0.0.3"}  # noqa: RUF012

    def __init__(self):
        self.namespaces = {host: f"rankherd-{os.getpid()}-{host}" for host in self.ADDRESSES}
        self._head = self.namespaces["head"]

    @staticmethod
    def possible():
        trial = ["unshare", "--net", "ip", "link", "add", "trial", "type", "bridge"]
        tools = all(map(shutil.which, ["ip", "nft", "unshare"]))
        return bool(tools) and subprocess.run(trial, capture_output=True).returncode == 0

    def __enter__(self):
        for host, namespace in self.namespaces.items():
            ip(f"netns add {namespace}")
            if host == "head":
                ip(f"-n {namespace} link add eth0 type bridge")
            else:
                ip(f"link add eth0 netns {namespace} type veth peer name {host} netns {self._head}")
                ip(f"-n {self._head} link set {host} master eth0 up")
            ip(f"-n {namespace} address add {self.ADDRESSES[host]}/24 dev eth0")
            ip(f"-n {namespace} link set eth0 up")
            ip(f"-n {namespace} link set lo up")
        return self

    def __exit__(self, *_):
        for namespace in self.namespaces.values():
            subprocess.run(["ip", "netns", "delete", namespace], check=False)

    def plug(self, node, plugged):
        ip(f"-n {self._head} link set {node} {'up' if plugged else 'down'}")

    def link_nodes(self, linked):
        """Unlinked, the two nodes' packets to each other vanish. Both still reach the head."""
        for node, peer in (("n0", "n1"), ("n1", "n0")):
            self.firewall(node, None if linked else f"ip saddr {self.ADDRESSES[peer]} drop")

    def shrink_send_buffers(self):
        """A sender then blocks after a few kilobytes, as it otherwise would after many."""
        for namespace in self.namespaces.values():
            command = ["ip", "netns", "exec", namespace, "tee", "/proc/sys/net/ipv4/tcp_wmem"]
            subprocess.run(command, input=b"4096 4096 4096", stdout=subprocess.DEVNULL, check=True)
            ip(f"-n {namespace} link set eth0 gso_max_segs 1")

    def port_of(self, host, pid):
        """The one port on which that process listens."""
        sockets = subprocess.check_output(["ss", "-N", self.namespaces[host], "-Hltnp"], text=True)
        (line,) = [line for line in sockets.splitlines() if f"pid={pid}," in line]
        return int(line.split()[3].rpartition(":")[2])

    def firewall(self, host, rule):
        """Replaces the host's one rule for what comes in."""
        chain = f"chain in {{ type filter hook input priority 0; {rule or 'accept'}; }}"
        command = ["ip", "netns", "exec", self.namespaces[host], "nft", "-f", "-"]
        script = f"flush ruleset\ntable ip harm {{\n{chain}\n}}\n"
        subprocess.run(command, input=script, text=True, check=True)


class Relay(socketserver.ThreadingTCPServer):
    """Passes connections on, but for the request or the reply that has `mark` in it."""

    daemon_threads = True

    def __init__(self, target, mark):
        super().__init__(("127.0.0.1", 0), None)
        self.address = f"127.0.0.1:{self.server_address[1]}"
        self.swallow = None
        self._clients = []
        self.has_swallowed = threading.Event()
        self._target, self._mark = tuple(target.split(":")), mark
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def reset_connections(self):
        for client in self._clients:
            with contextlib.suppress(OSError):
                client.shutdown(socket.SHUT_RDWR)

    def finish_request(self, client, _):
        self._clients.append(client)
        with contextlib.suppress(OSError), socket.create_connection(self._target) as server:
            while True:
                (source, *_), _, _ = select.select([client, server], [], [])
                if not (data := source.recv(1 << 16)):
                    return
                if self._mark in data and self.swallow == (
                    "request" if source is client else "reply"
                ):
                    self.has_swallowed.set()
                    while server.recv(1 << 16):
                        pass
                    return
                (server if source is client else client).sendall(data)


@contextlib.contextmanager
def empty_hub(product, status, delays=()):
    """Gives the product a hub that answers with `status`, at first after the `delays` it pops."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            time.sleep(delays.pop() if delays else 0)
            with contextlib.suppress(ConnectionError):
                self.send_error(status)

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        product.env = {k: v for k, v in product.env.items() if not k.lower().endswith("_proxy")}
        product.env |= {
            "HF_HUB_OFFLINE": "0",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_HOME": str(product.folder / "hub"),
            "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
        }
        yield
        hub.shutdown()


def may_mount():
    trial = ["unshare", "--mount", "mount", "-t", "tmpfs", "none", "/tmp"]
    return shutil.which("unshare") and subprocess.run(trial, capture_output=True).returncode == 0


@contextlib.contextmanager
def wedged(pid):
    """No thread of the process runs, and yet no signal has stopped it."""
    seize, interrupt, detach, all_children = 0x4206, 0x4207, 17, 0x40000000
    ptrace = ctypes.CDLL(None).ptrace
    # The main thread last, as it is the last to be reaped.
    threads = sorted((thread.id for thread in psutil.Process(pid).threads()), reverse=True)
    held = [thread for thread in threads if ptrace(seize, thread, None, None) == 0]
    assert pid in held
    for thread in held:
        ptrace(interrupt, thread, None, None)
    try:
        yield
    finally:
        for thread in sorted(held, key=lambda thread: thread == pid):
            # One that has been killed can go only once its tracer has heard of it.
            while ptrace(detach, thread, None, None) != 0:
                if not os.WIFSTOPPED(os.waitpid(thread, all_children)[1]):
                    break


class MemoryLimit:
    """A control group inside this process's own."""

    def __init__(self):
        groups = dict(
            line.split(":", 2)[1:] for line in Path("/proc/self/cgroup").read_text().splitlines()
        )
        version_1 = "memory" in groups
        parent = f"memory{groups['memory']}" if version_1 else groups[""].lstrip("/")
        self._folder = Path("/sys/fs/cgroup", parent, f"rankherd-test-{os.getpid()}")
        self._limit = self._folder / ("memory.limit_in_bytes" if version_1 else "memory.max")
        self._usage = self._folder / ("memory.usage_in_bytes" if version_1 else "memory.current")

    def create(self):
        """False without the right to, or where swap would take the place of a kill."""
        with contextlib.suppress(OSError):
            self._folder.mkdir()
        return self._limit.exists() and psutil.swap_memory().total == 0

    def enter(self):
        (self._folder / "cgroup.procs").write_text(str(os.getpid()))

    def set(self, limit):
        self._limit.write_text(str(limit))

    def exhaust(self, victim):
        """Fills the group until the kernel has killed that process, which is in it."""
        Path(f"/proc/{victim}/oom_score_adj").write_text("1000")
        self.set(int(self._usage.read_text()) + (64 << 20))
        hog = f"""
held = []
while open("/proc/{victim}/statm").read().split()[1] != "0": held.append(b"x" * (1 << 20))
"""
        subprocess.run([sys.executable, "-c", hog], preexec_fn=self.enter, capture_output=True)

    def remove(self):
        with contextlib.suppress(OSError):
            self._folder.rmdir()
        return not self._folder.exists()
