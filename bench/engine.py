"""What the rollout's engine is asked to do: for a conversation, and as replicas are added."""

import json
import random
import re
import subprocess

import psutil
from peer import fetch_model
from product import BINARY, REAL_MODEL, temporary_product, wait_for

STEPS = 10


def measure_conversations() -> None:
    dice = random.Random(0)
    task = {
        "model": str(fetch_model(REAL_MODEL)),
        "device": "cpu",
        "precision": "fp32",
        "graphs": False,
        "prompts": [[dice.randrange(100, 40000) for _ in range(100)] for _ in range(4)],
        "samples": 1,
        "new_tokens": 32,
        "stop_tokens": [],
        "turns": 8,
        "reply_tokens": 50,
    }
    command = [str(BINARY.with_name("bench-generate")), json.dumps(task)]
    for name, found in json.loads(subprocess.check_output(command)).items():
        print(
            f"eight turns {name}: {found['computed_tokens'] / found['tokens']:.2f} times the"
            f" arithmetic of one pass, in {found['seconds']:.1f} s"
        )


def bytes_sent(sender: int, receivers: list[int]) -> int:
    """Returns what the kernel has counted on the TCP connections between those processes."""
    ports = {c.laddr.port for pid in receivers for c in psutil.Process(pid).net_connections("tcp")}
    table = subprocess.check_output(["ss", "-tinpHO"], text=True)
    rows = re.findall(rf":(\d+)\s+users:\S*pid={sender},.* bytes_sent:(\d+)", table)
    return sum(int(count) for port, count in rows if int(port) in ports)


def bytes_per_step(replicas: int) -> float:
    with temporary_product() as product:
        dice = random.Random(0)
        rows = [{"prompt": "".join(dice.choices("0123456789 ", k=2000))} for _ in range(64)]
        data = product.write_rows("rows.jsonl", rows)
        product.start_endless_run(
            f"data={{train: {data}, prompts_per_step: 32, chat_template: none}}",
            "data.overlong=truncate",
            "data.max_prompt_tokens=512",
            "grpo={samples_per_prompt: 2, kl_coef: 0}",
            "placement=separate",
            "checkpoint.every=0",
            f"rollout={{max_new_tokens: 64, ignore_eos: true, parallel: {{dp: {replicas}}}}}",
        )
        driver = product.pid_of("driver")
        rollouts = [product.pid_of("rollout", rank) for rank in range(replicas)]

        def sent_by_step(count: int) -> int:
            wait_for(lambda: len(product.metrics()) >= count)
            return bytes_sent(driver, rollouts)

        first = len(product.metrics()) + 1
        before = sent_by_step(first)
        return (sent_by_step(first + STEPS) - before) / STEPS


def main() -> None:
    measure_conversations()
    for replicas in (1, 2, 4, 8):
        print(
            f"{replicas} replicas are sent {bytes_per_step(replicas):.0f} bytes a step", flush=True
        )


if __name__ == "__main__":
    main()
