"""The files of deploy/, under the real tools where those are installed."""

import os
import re
import resource
import shlex
import shutil
import subprocess

import pytest
import yaml
from harm import Network
from product import BINARY, ENDLESS, ROOT, tool, wait_for

DEPLOY = ROOT / "deploy"
UNITS = sorted((DEPLOY / "systemd").glob("*.service"))

SLURM_CONF = """
ClusterName=test
SlurmctldHost={host}({address})
SlurmUser=root
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmdLogFile={folder}/slurmd.log
SlurmctldLogFile={folder}/slurmctld.log
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SchedulerParameters=sched_interval=1
MailProg=/bin/true
SlurmdParameters=config_overrides
NodeName={host} NodeAddr={address} CPUs=2 State=UNKNOWN
PartitionName=all Nodes=ALL Default=YES State=UP
"""


def test_the_slurm_script_runs_a_job_on_a_real_slurm(product):
    munged, slurmctld, slurmd, sbatch = map(tool, ["munged", "slurmctld", "slurmd", "sbatch"])
    if not Network.possible():
        pytest.skip("needs iproute2, nftables, and the right to make network namespaces")
    folder = product.folder / "slurm"
    (folder / "spool").mkdir(parents=True)
    (folder / "key").write_bytes(os.urandom(128))
    (folder / "key").chmod(0o600)
    # No plugin here uses control groups, but slurmd looks for them unless it is told their sort.
    (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
    host = os.uname().nodename.partition(".")[0]
    conf = SLURM_CONF.format(host=host, address=Network.ADDRESSES["head"], folder=folder)
    product.env |= {
        "SLURM_CONF": str(product.write("slurm/slurm.conf", conf)),
        "RANKHERD": str(BINARY),
        "RANKHERD_AGENT_FLAGS": "--cpu --slots 2",
    }
    with Network() as network:
        product.namespace = network.namespaces["head"]
        files = [f"--{name}-file={folder}/{name}" for name in ("key", "pid", "seed")]
        product.start(
            "--foreground", "--force", f"--socket={folder}/munge.socket", *files, program=munged
        )
        wait_for((folder / "munge.socket").exists)
        for daemon in (slurmctld, slurmd):
            product.start("-D", program=daemon)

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
