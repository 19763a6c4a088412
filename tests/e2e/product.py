"""Drives the real programs, as a user would, and keeps track of the processes that they start."""

import contextlib
import functools
import http.client
import json
import os
import shutil
import signal
import socket
import subprocess
import tempfile
import threading
import time
import uuid
from datetime import datetime
from pathlib import Path
from urllib.parse import urlsplit

import psutil
import pytest

ROOT = Path(__file__).resolve().parents[2]
FIXTURES = ROOT / "tests/fixtures"
BINARY = Path(os.environ.get("RANKHERD_BUILD", ROOT / "build/cpu")) / "bin/rankherd"
QUICKSTART = ROOT / "examples/quickstart.yaml"
REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKEN = "a-token-for-tests"
PATIENCE = 120
"""Seconds after which a test gives up. Nothing is expected to take nearly that long."""

TINY_JOB = {
    "model": str(FIXTURES / "llama"),
    "steps": 3,
    "device": "cpu",
    "precision": "fp32",
    "data": {"train": str(ROOT / "examples/data/addition.jsonl"), "prompts_per_step": 3},
    "reward": [{"builtin": "regex", "pattern": "[a-f]"}],
    "grpo": {"samples_per_prompt": 5, "kl_coef": 0.1},
    "optimizer": {"lr": 0.001},
    "rollout": {"max_new_tokens": 16},
    "log": {"samples": True},
    "recovery": {"max_restarts": 0},
}
ENDLESS = "steps=1000000"


@functools.cache
def gpu_is_offered():
    """Asks the build under test. An agent names its slots before it looks for its controller."""
    with tempfile.TemporaryDirectory() as state, socket.create_server(("127.0.0.1", 0)) as silent:
        command = [BINARY, "agent", "--state", state, f"--controller=:{silent.getsockname()[1]}"]
        env = {**os.environ, "RANKHERD_TOKEN": TOKEN}
        with subprocess.Popen(command, env=env, stderr=subprocess.PIPE, text=True) as agent:
            offer = agent.stderr.readline()
            agent.kill()
    return "cuda slot" in offer


DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def full(*case):
    """Parameters that only `tests/run --full` runs, as quicker cases test the same behaviour."""
    return pytest.param(*case, marks=pytest.mark.full)


def cases(every, quick):
    """Parameters for a test, of which `tests/run` runs only those in `quick`."""
    every, quick = ([c if isinstance(c, tuple) else (c,) for c in each] for each in (every, quick))
    assert all(case in every for case in quick)
    return [pytest.param(*case) if case in quick else full(*case) for case in every]


def tool(name):
    """Its path. The test is skipped if it is not installed."""
    path = os.pathsep.join([os.environ["PATH"], "/usr/sbin"])
    return shutil.which(name, path=path) or pytest.skip(f"needs {name}")


def wait_for(condition):
    deadline = time.monotonic() + PATIENCE
    while True:
        start = time.monotonic()
        if value := condition():
            return value
        assert time.monotonic() < deadline, "the condition never came true"
        # A costly condition, such as one that starts a process, is checked less often.
        time.sleep(min(0.02 + 3 * (time.monotonic() - start), 0.2))


def read_lines(path):
    return [json.loads(line) for line in Path(path).read_text().split("\n") if line]


def fetch(url, key=TOKEN, method="GET", tls=None, **options):
    """The status and the body. `tls` is an ssl.SSLContext."""
    parts = urlsplit(url)
    if tls:
        connection = http.client.HTTPSConnection(parts.netloc, timeout=PATIENCE, context=tls)
    else:
        connection = http.client.HTTPConnection(parts.netloc, timeout=PATIENCE)
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    connection.request(method, url.partition(parts.netloc)[2], headers=headers, **options)
    with connection.getresponse() as response:
        return response.status, response.read().decode()


def parse_time(text):
    return datetime.fromisoformat(text.replace("Z", "+00:00"))


def labels(actors):
    return {f"{actor['role']}/{actor['rank']}" for actor in actors}


class Product:
    def __init__(self, folder):
        self.namespace = None
        self.folder = folder
        self.out = folder / "out"
        self.job = self.write("job.yaml", json.dumps(TINY_JOB, indent=1))
        self._reserved = []
        self._mark = uuid.uuid4().hex
        self.env = {
            **{k: v for k, v in os.environ.items() if not k.startswith("RANKHERD_TLS_")},
            "RANKHERD_TOKEN": TOKEN,
            "RANKHERD_TEST_MARK": self._mark,
            "XDG_STATE_HOME": str(folder / "state"),
            "XDG_CONFIG_HOME": str(folder / "config"),
            "HF_HUB_OFFLINE": "1",
        }

    def write(self, name, contents):
        path = self.folder / name
        path.write_bytes(contents if isinstance(contents, bytes) else contents.encode())
        return path

    def write_rows(self, name, rows):
        return self.write(name, "\n".join(map(json.dumps, rows)))

    def reserve_port(self):
        """While its server is down, the kernel gives it to nobody who asks for any free port."""
        holder = socket.socket()
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        self._reserved.append(holder)
        return holder.getsockname()[1]

    def python_reward(self, source, options=""):
        """The override that scores with `score` of this source."""
        self.write("my_reward.py", source)
        return f"reward=[{{python: 'my_reward.py:score', {options}}}]"

    def start(self, *arguments, namespace=None, hidden=None, program=BINARY, **options):
        """To the process, the folder `hidden` is an empty one of its own."""
        namespace = namespace or self.namespace
        inside = ["ip", "netns", "exec", namespace] if namespace else []
        if hidden:
            cover = 'mount -t tmpfs none "$0" && exec "$@"'
            inside += ["unshare", "--mount", "sh", "-c", cover, hidden]
        return subprocess.Popen(
            [*inside, program, *map(str, arguments)],
            **{"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **options},
            cwd=self.folder,
            env=self.env,
            text=True,
            start_new_session=True,
        )

    def finish(self, process, status=0, patience=PATIENCE):
        stdout, stderr = process.communicate(timeout=patience)
        assert process.returncode == status, f"{stdout}\n{stderr}"
        return subprocess.CompletedProcess(process.args, status, stdout, stderr)

    def call(self, *arguments, status=0, patience=PATIENCE):
        return self.finish(self.start(*arguments), status, patience)

    def run(self, *arguments, status=0):
        return self.call("run", self.job, *arguments, "--out", self.out, status=status)

    def start_endless_run(self, *arguments, **options):
        """Returns once it has finished a step. Other commands then go to its controller."""
        process = self.start("run", self.job, ENDLESS, *arguments, "--out", self.out, **options)
        self.env["RANKHERD_CONTROLLER"] = process.stdout.readline().split()[3].rstrip(",")
        assert any(line.startswith("step") for line in process.stdout), process.stderr.read()
        return process

    def status(self, *job):
        return json.loads(self.call("status", *job, "--json").stdout)

    def pid_of(self, role, rank=0):
        actors = self.status()["jobs"][-1]["actors"]
        return next(a["pid"] for a in actors if (a["role"], a["rank"]) == (role, rank))

    def metrics(self):
        return read_lines(self.out / "metrics.jsonl")

    def samples(self):
        return read_lines(self.out / "samples.jsonl")

    def errors(self):
        return read_lines(self.out / "errors.jsonl")

    def only_error(self):
        (error,) = self.errors()
        return error

    def await_error(self):
        errors = self.out / "errors.jsonl"
        wait_for(lambda: errors.exists() and errors.read_text().endswith("\n"))
        return self.only_error()

    def processes(self):
        """Every live descendant of what this object started, wherever it was reparented."""
        found = psutil.process_iter(["environ", "name"])
        return [
            p for p in found if (p.info["environ"] or {}).get("RANKHERD_TEST_MARK") == self._mark
        ]

    def peak_bytes(self):
        """The sum of each live process's largest resident memory so far."""
        statuses = (Path(f"/proc/{p.pid}/status").read_text() for p in self.processes())
        return sum(int(status.partition("VmHWM:")[2].split()[0]) * 1024 for status in statuses)

    def job_processes(self):
        """Those that are not part of the cluster itself."""
        return [
            p for p in self.processes() if p.info["name"] not in ("rankherd", "rankherd-sweeper")
        ]

    def close(self):
        for holder in self._reserved:
            holder.close()
        self.kill_all()

    def kill_all(self):
        for process in self.processes():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()


@contextlib.contextmanager
def temporary_product():
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.closing(Product(Path(folder))) as product,
    ):
        yield product


class Cluster:
    """A controller, and agents with `slots` each."""

    def __init__(self, product, slots=1, agents=("n0", "n1")):
        self.product = product
        self.slots = slots
        self.state = product.folder / "controller"
        self.start_controller(f"127.0.0.1:{product.reserve_port()}")
        self.agents = {name: self.start_agent(name) for name in agents}
        self.await_nodes(len(agents))

    def start_controller(self, address, *flags, **options):
        self.controller = self.product.start(
            "controller",
            "--listen",
            address,
            "--dashboard=:0",
            "--state",
            self.state,
            *flags,
            **options,
        )
        first = self.controller.stderr.readline()
        self.dashboard = first.split()[-1]
        # Agents that are back may be logged before this.
        lines = (line for line in self.controller.stderr if "listens on" in line)
        listening = next(lines, None)
        assert listening, f"the controller did not start: {first}"
        self.address = self.product.env["RANKHERD_CONTROLLER"] = listening.split()[-1]

    def kill_controller(self):
        self.controller.kill()
        self.controller.wait()

    def start_simulated_nodes(self, nodes, slots):
        # A pipe that nobody reads would fill with their joining, and block the controller.
        threading.Thread(target=self.controller.stderr.read, daemon=True).start()
        self.product.start(self.address, nodes, slots, program=BINARY.with_name("simulated-nodes"))
        self.await_nodes(nodes)

    def start_agent(self, name, *flags, **options):
        state = self.product.folder / name
        flags = ["--name", name, "--slots", self.slots, "--cpu", "--state", state, *flags]
        return self.product.start("agent", *flags, **options)

    def status(self, *job):
        """What `rankherd status --json` prints, without starting a process where HTTP will do."""
        if self.product.namespace or not self.dashboard.startswith("http://"):
            return self.product.status(*job)
        query = "".join(f"?job={name}" for name in job)
        code, body = fetch(
            f"{self.dashboard}/api/status{query}", self.product.env["RANKHERD_TOKEN"]
        )
        assert code == 200, body
        return json.loads(body)

    def await_nodes(self, count):
        wait_for(lambda: [n["state"] for n in self.status()["nodes"]].count("READY") == count)

    def submit(self, *arguments, out=None):
        product = self.product
        result = product.call("submit", product.job, *arguments, "--out", out or product.out)
        (job,) = result.stdout.splitlines()
        return job

    def job(self, job):
        return self.status(job)["jobs"][0]

    def await_end(self, job):
        wait_for(lambda: "ended" in self.job(job))
        return self.job(job)

    def submit_endless(self, *arguments):
        job = self.submit(ENDLESS, "policy.parallel.dp=2", *arguments)
        wait_for(lambda: self.job(job)["step"] > 0)
        return job

    def stop(self):
        for process in [*self.agents.values(), self.controller]:
            process.send_signal(signal.SIGTERM)
            self.product.finish(process)


class NetworkedCluster(Cluster):
    """The same on the hosts of a harm.Network. Commands run on its head."""

    def __init__(self, product, network, slots=1, agents=("n0", "n1")):
        self.network = network
        product.namespace = network.namespaces["head"]
        # Namespaces share memory, as real hosts do not.
        product.env["UCX_TLS"] = "self,tcp"
        product.env["UCX_NET_DEVICES"] = "eth0"
        product.env["UCX_TCP_BRIDGE_ENABLE"] = "y"  # The head's interface is the bridge itself.
        super().__init__(product, slots, agents)

    def start_controller(self, _):
        super().start_controller("0.0.0.0:7470", "--insecure")
        self.product.env["RANKHERD_CONTROLLER"] = f"{self.network.ADDRESSES['head']}:7470"

    def start_agent(self, name, *flags):
        namespace = self.network.namespaces[name]
        return super().start_agent(name, "--insecure", *flags, namespace=namespace)
