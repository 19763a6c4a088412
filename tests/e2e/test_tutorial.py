"""The shell blocks of docs/tutorial.md, run in order in one shell, do what the page promises."""

import re
import shlex
import subprocess

import pytest
from product import BINARY, FIXTURES, ROOT, read_lines, wait_for


class Reader:
    """Types the tutorial's blocks into one bash, which stops at the first command that fails."""

    def __init__(self, product, replacements):
        page = (ROOT / "docs/tutorial.md").read_text()
        self.blocks = re.findall(r"^```sh\n(.*?)^```", page, re.MULTILINE | re.DOTALL)
        for old, new in replacements.items():
            assert any(old in block for block in self.blocks), f"the tutorial no longer has {old}"
            self.blocks = [block.replace(old, new) for block in self.blocks]
        self.product = product
        self.shell = product.start("-e", program="bash", stdin=subprocess.PIPE)

    def run_through(self, command):
        """Runs blocks until one has held `command`, and returns the output of that block."""
        while True:
            block = self.blocks.pop(0)
            output = self._run(block)
            if command in block:
                return output

    def _run(self, block):
        script = self.product.write(f"block-{len(self.blocks)}.sh", block)
        log, done = script.with_suffix(".log"), script.with_suffix(".done")
        line = "source {} </dev/null >{} 2>&1; echo $? >{}"
        line = line.format(*(shlex.quote(str(path)) for path in (script, log, done)))
        print(line, file=self.shell.stdin, flush=True)
        wait_for(lambda: (done.exists() and done.read_text()) or self.shell.poll() is not None)
        assert done.exists() and done.read_text() == "0\n", f"{block}\n{log.read_text()}"
        return log.read_text()


def rewards(run):
    return [line["critic/rewards/mean"] for line in read_lines(run / "metrics.jsonl")]


@pytest.mark.slow
def test_the_tutorial_leads_from_a_first_job_to_a_cluster_that_survives_a_crash(product):
    # The shell starts in a stand-in for the checkout, whose launcher is the build under test.
    (product.folder / "rankherd").symlink_to(BINARY.resolve())
    (product.folder / "examples").symlink_to(ROOT / "examples")
    # A reader sets no token, so the first command that needs one writes the token's file.
    del product.env["RANKHERD_TOKEN"]
    controller = product.env["RANKHERD_CONTROLLER"] = f"127.0.0.1:{product.reserve_port()}"
    dashboard = f"127.0.0.1:{product.reserve_port()}"
    offline = shlex.join([f"model={FIXTURES / 'llama'}", "steps=2"])
    reader = Reader(
        product,
        {
            "~/rankherd-tutorial": "tutorial",
            "127.0.0.1:7470": controller,
            "127.0.0.1:7471": dashboard,
            "run quickstart/job.yaml": f"run quickstart/job.yaml {offline}",
        },
    )
    runs = product.folder / "tutorial/runs"

    said = reader.run_through("--out runs/first")
    assert "dashboard http://127.0.0.1:" in said
    assert f"the trained model is in {runs / 'first/model'}" in said
    first, *_, last = rewards(runs / "first")
    assert first < 0.2 and last > 0.6

    said = reader.run_through("ls runs/first")
    assert said.count("\nresponse ") == 3 and "compute_score: 0" in said

    said = reader.run_through("--resume")
    assert "with 2 policy ranks" in said and "resumed from the checkpoint of step 30" in said
    assert len(rewards(runs / "first")) == 35

    reader.run_through("rankherd controller")
    log = runs.parent / "controller.log"
    wait_for(lambda: log.exists() and "listens on" in log.read_text())
    wait_for(lambda: [node["state"] for node in product.status()["nodes"]] == ["READY"] * 2)
    said = reader.run_through("rankherd status")
    assert re.search(r"node1 +READY.*\nnode2 +READY", said)
    assert f"http://{dashboard}/" in said

    reader.run_through("--out runs/cluster")
    (job,) = product.status("subtract")["jobs"]
    assert {a["node"] for a in job["actors"] if a["role"] == "policy"} == {"node1", "node2"}

    said = reader.run_through("--inject")
    assert re.search(r"WORKER_CRASHED in step 5 .* policy/1 on node[12]", said)
    (error,) = read_lines(runs / "crash/errors.jsonl")
    assert error["recovery"]["source"] == "the snapshot"
    assert error["recovery"]["steps_lost"] == 0
    assert "WORKER_CRASHED" in reader.run_through("rankherd explain")
    assert reader.run_through("cmp ") == "identical\n"

    reader.run_through("kill ")
    wait_for(lambda: [process.pid for process in product.processes()] == [reader.shell.pid])

    reader.run_through("rankherd init")
    assert (runs / "quickstart/model/config.json").exists()
    assert not reader.blocks
    product.finish(reader.shell)
