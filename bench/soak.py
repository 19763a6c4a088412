"""A long sharded job with random faults of processes, nodes and the network.

Does it end as an undisturbed one does, how much of its time is useful, and does anything leak?
Each of three network namespaces has an agent, and the job needs two of them.
"""

import argparse
import contextlib
import os
import random
import signal
import sys
import time
from pathlib import Path

import psutil
from harm import Network
from outcomes import outcome
from product import NetworkedCluster, Product, temporary_product, wait_for
from recovering import snapshot_files

STEP_SECONDS = 1
SAMPLES_PER_STEP = 15
# It waits, so the run's length does not depend on the machine.
REWARD = f"""
import os, time
def score(source, text, truth):
    time.sleep({STEP_SECONDS / SAMPLES_PER_STEP} if os.environ.get("PACED") else 0)
    return len(text)
"""
LAYOUT = ["policy.parallel={dp: 2, tp: 2, zero: 3}", "rollout.max_new_tokens=4"]
TIMEOUTS = "timeouts={node: 1s, progress: 2s}"
FAULTS = {"SIGKILL": 6, "SIGSTOP": 1, "agent killed": 2, "node cut off": 1, "link cut": 1}


def descriptors(product: Product) -> int:
    return sum(process.num_fds() for process in product.processes())


def holdings(product: Product) -> str:
    processes = product.processes()
    files = descriptors(product)
    memory = sum(process.memory_info().rss for process in processes) / 2**20
    segments = len(Path("/proc/sysvipc/shm").read_text().splitlines()) - 1
    segments += len(list(Path("/dev/shm").iterdir()))
    return f"{len(processes)} processes, {files} descriptors, {segments} segments, {memory:.0f} MiB"


def cause(fault: str, cluster: NetworkedCluster, job: str, chance: random.Random) -> None:
    """Causes the fault, and mends any damage to the network once the job has noticed it."""
    product, network = cluster.product, cluster.network
    actors = cluster.job(job)["actors"]
    nodes = sorted({actor["node"] for actor in actors})
    errors = product.out / "errors.jsonl"
    before = errors.stat().st_size if errors.exists() else 0

    def await_error() -> None:
        wait_for(lambda: errors.exists() and errors.stat().st_size > before)

    if fault == "agent killed":
        node = chance.choice(nodes)
        cluster.agents[node].kill()
        cluster.agents[node].communicate()
        cluster.agents[node] = cluster.start_agent(node)
    elif fault == "node cut off":
        node = chance.choice([node for node in nodes if node != "head"])
        network.plug(node, False)
        await_error()
        network.plug(node, True)
    elif fault == "link cut":
        # The controller's own port stays open.
        node, peer = nodes[1], Network.ADDRESSES[nodes[0]]
        network.firewall(node, f"ip saddr {peer} tcp sport != 7470 drop")
        await_error()
        network.firewall(node, None)
    else:
        os.kill(chance.choice(actors)["pid"], signal.Signals[fault])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=30)
    parser.add_argument("--gap", type=int, default=60, help="mean seconds between faults")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    chance = random.Random(options.seed)
    steps = round(options.minutes * 60 / STEP_SECONDS)
    with Network() as network, temporary_product() as product:
        cluster = NetworkedCluster(product, network, slots=2, agents=Network.ADDRESSES)
        arguments = [*LAYOUT, f"steps={steps}", product.python_reward(REWARD)]
        print("before the job:", holdings(product), flush=True)
        job = cluster.submit(*arguments, TIMEOUTS, "recovery.max_restarts=3", "env.PACED=1")
        due, gaps = 0, (options.gap // 2, options.gap * 3 // 2)
        while (due := due + chance.randint(*gaps) // STEP_SECONDS) < steps - 3:
            while (status := cluster.job(job))["step"] < due:
                if "ended" in status:
                    sys.exit(f"the job ended early: {status.get('error')}")
                time.sleep(1)
            time.sleep(chance.random() * STEP_SECONDS)
            (fault,) = chance.choices(list(FAULTS), list(FAULTS.values()))
            with contextlib.suppress(psutil.NoSuchProcess):
                print(f"step {due}: {holdings(product)}; {fault}", flush=True)
            cause(fault, cluster, job, chance)
        state = cluster.await_end(job)["state"]
        # An agent closes a process's descriptors a moment after its end.
        wait_for(lambda: not product.job_processes())
        wait_for(lambda: not any(map(snapshot_files, cluster.agents.values())))
        time.sleep(3)
        print("after the job:", holdings(product))
        goodput = product.metrics()[-1]["perf/goodput"]
        recoveries = [(error["kind"], error["recovery"]) for error in product.errors()]
        for kind, recovery in recoveries:
            print(f"{kind}: {recovery}")
        lost = sum(recovery.get("steps_lost", 0) for _, recovery in recoveries)
        print(f"{state} after {len(recoveries)} faults, which lost {lost} finished steps")
        print(f"{goodput:.1%} of its time went into steps that were kept", flush=True)

        calm = product.folder / "undisturbed"
        product.call("submit", product.job, *arguments, "--out", calm, "--wait", patience=3600)
        if outcome(product.out) != outcome(calm):
            sys.exit("it differs from the undisturbed run")
        print("its weights, samples and metrics are those of the undisturbed run")


if __name__ == "__main__":
    main()
