"""The files of deploy/, under the real tools where those are installed."""

import contextlib
import os
import re
import resource
import shlex
import shutil
import signal
import subprocess

import pytest
import yaml
from harm import Network
from product import BINARY, ENDLESS, ROOT, tool, wait_for
from recovering import paced, recoveries

DEPLOY = ROOT / "deploy"
UNITS = sorted((DEPLOY / "systemd").glob("*.service"))

SLURM_CONF = """
ClusterName=test
SlurmctldHost={host}({address})
SlurmUser=root
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmdLogFile={folder}/slurmd-%n.log
SlurmctldLogFile={folder}/slurmctld.log
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd-%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SchedulerParameters=sched_interval=1
MailProg=/bin/true
SlurmdParameters=config_overrides
{nodes}
PartitionName=all Nodes=ALL Default=YES State=UP
"""


@contextlib.contextmanager
def real_slurm(product, nodes):
    """Runs Slurm with a node in each of these namespaces, and yields the network."""
    munged, slurmctld, slurmd = map(tool, ["munged", "slurmctld", "slurmd"])
    if not Network.possible():
        pytest.skip("needs iproute2, nftables, and the right to make network namespaces")
    folder = product.folder / "slurm"
    folder.mkdir()
    (folder / "key").write_bytes(os.urandom(128))
    (folder / "key").chmod(0o600)
    # No plugin here uses control groups, but slurmd looks for them unless it is told their sort.
    (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
    conf = SLURM_CONF.format(
        host=os.uname().nodename.partition(".")[0],
        address=Network.ADDRESSES["head"],
        folder=folder,
        nodes="\n".join(f"NodeName={n} NodeAddr={Network.ADDRESSES[n]} CPUs=2" for n in nodes),
    )
    product.env |= {
        "SLURM_CONF": str(product.write("slurm/slurm.conf", conf)),
        "RANKHERD": str(BINARY),
        "RANKHERD_AGENT_FLAGS": f"--cpu --slots {2 // len(nodes)}",
    }
    with Network() as network:
        product.namespace = network.namespaces["head"]
        files = [f"--{name}-file={folder}/{name}" for name in ("key", "pid", "seed")]
        product.start(
            "--foreground", "--force", f"--socket={folder}/munge.socket", *files, program=munged
        )
        wait_for((folder / "munge.socket").exists)
        product.start("-D", program=slurmctld)
        for node in nodes:
            (folder / f"spool-{node}").mkdir()
            named = ["--uts", "sh", "-c", 'hostname "$0" && exec "$@"', node, slurmd, "-D"]
            product.start(*named, program="unshare", namespace=network.namespaces[node])
        yield network


@pytest.mark.slow
def test_the_slurm_script_survives_the_loss_of_a_node(product):
    with real_slurm(product, ["n0", "n1"]) as network:
        # Namespaces share memory, as real hosts do not.
        product.env |= {"UCX_TLS": "self,tcp", "UCX_NET_DEVICES": "eth0"}
        said = product.write("said", "")
        elastic = ["recovery={max_restarts: 1, shrink: true}", "timeouts.node=3s"]
        job = [
            product.job,
            "policy.parallel={dp: 2, zero: 3}",
            "steps=20",
            paced(product),
            *elastic,
        ]
        flags = ["--wait", "--nodes=2", f"--output={said}", DEPLOY / "slurm.sbatch"]
        batch = product.start(*flags, *job, "--out", product.out, program=tool("sbatch"))
        wait_for(lambda: "step  2/20" in said.read_text())
        network.plug("n1", False)
        pids = subprocess.check_output(["ip", "netns", "pids", network.namespaces["n1"]])
        for pid in pids.split():
            with contextlib.suppress(ProcessLookupError):
                os.kill(int(pid), signal.SIGKILL)
        down = ["update", "NodeName=n1", "State=DOWN", "Reason=lost"]
        product.finish(product.start(*down, program=tool("scontrol")))
        product.finish(batch)
        assert recoveries(product) == [("NODE_LOST", "the snapshot", 0)]
        assert "going on with 1 of the 2 ranks" in said.read_text()
        assert len(product.metrics()) == 20


@pytest.mark.slow
def test_the_slurm_script_runs_a_job_on_a_real_slurm(product):
    with real_slurm(product, ["head"]):
        sbatch = tool("sbatch")

        def batch(*arguments, status):
            job = [DEPLOY / "slurm.sbatch", product.job, "policy.parallel.dp=2", *arguments]
            product.finish(product.start("--wait", "--output=said", *job, program=sbatch), status)
            return (product.folder / "said").read_text()

        assert "step 3/3" in batch("--out", product.out, status=0)
        assert len(product.metrics()) == 3
        assert "WORKER_CRASHED" in batch("--inject=crash:policy/1@1", status=1)

        def slurm(command, *arguments):
            return product.finish(product.start(*arguments, program=tool(command))).stdout

        said = product.write("again", "")
        job = [DEPLOY / "slurm.sbatch", product.job, ENDLESS, "--out", product.folder / "long"]
        login_node = ["--memlock=4096", sbatch]
        number = slurm("prlimit", *login_node, "--parsable", f"--output={said}", *job).strip()
        wait_for(lambda: "saved step" in said.read_text())
        workers = [p for p in product.processes() if p.name() == "rankherd-worker"]
        assert min(p.rlimit(resource.RLIMIT_MEMLOCK)[0] % 2**64 for p in workers) > 4096
        slurm("scancel", "--batch", "--signal=USR1", number)
        wait_for(lambda: "JobState=PENDING" in slurm("scontrol", "show", "job", number))
        # Slurm would wait two minutes. It refuses a start in the very second of the requeue.
        slurm("scontrol", "update", f"JobId={number}", "StartTime=now+2")
        wait_for(lambda: "resumed from the checkpoint" in said.read_text())
        slurm("scancel", number)
        wait_for(lambda: "JobState=CANCELLED" in slurm("scontrol", "show", "job", number))
        assert said.read_text().count("--resume goes on") == 2
        assert not [p for p in product.processes() if p.name().startswith("rankherd")]


def test_systemd_accepts_the_units():
    verify = [tool("systemd-analyze"), "verify", "--man=no", *UNITS]
    result = subprocess.run(verify, capture_output=True, text=True)
    # An unknown key draws only a warning.
    assert (result.returncode, "rankherd" in result.stderr) == (0, False), result.stderr


def test_promtool_accepts_the_scrape_config(tmp_path):
    for name in ("rankherd-head.pem", "rankherd-view-key"):
        (tmp_path / name).touch()
    config = shutil.copy(DEPLOY / "prometheus.yml", tmp_path)
    subprocess.run([tool("promtool"), "check", "config", config], check=True)


def test_every_command_in_these_files_has_the_flags_that_it_is_given(product):
    services = yaml.safe_load((DEPLOY / "compose.yaml").read_text())["services"]
    commands = [service["command"] for service in services.values()]
    for manifest in yaml.safe_load_all((DEPLOY / "kubernetes.yaml").read_text()):
        pod = manifest["spec"].get("template", {}).get("spec", {})
        commands += [container["args"] for container in pod.get("containers", [])]
    for unit in UNITS:
        text = unit.read_text().replace("\\\n", "")
        commands.append(shlex.split(re.search("ExecStart=.*? rankherd (.*)", text)[1]))
    assert len(commands) == 7
    for name, *arguments in commands:
        known = re.findall(r"--[\w-]+", product.call(name, "--help").stdout)
        assert {a.partition("=")[0] for a in arguments if a.startswith("--")} <= set(known)
