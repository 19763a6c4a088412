"""What only simulated GPUs can show of a job: its counts, and faults during a transfer."""

import json
import math
import os
import shutil
import signal
import struct
import subprocess

import psutil
import pytest
import torch
from outcomes import outcome, undisturbed
from product import FIXTURES, ROOT, full, labels, wait_for
from replay import assert_replays
from transformers import AutoModelForCausalLM, Qwen2Config

pytestmark = pytest.mark.simulated

ON_GPUS = ["device=cuda", "checkpoint.every=0", "--share-gpus"]
QWEN2_7B = {
    "hidden_size": 3584,
    "intermediate_size": 18944,
    "num_hidden_layers": 28,
    "num_attention_heads": 28,
    "num_key_value_heads": 4,
    "vocab_size": 152064,
}


def model_of_zeros(product, shape):
    """Its weights are a hole in their file, and take no room on the disk."""
    folder = product.folder / "zeros"
    config = Qwen2Config(**shape, architectures=["Qwen2ForCausalLM"], eos_token_id=2)
    config.save_pretrained(folder)
    shutil.copy(FIXTURES / "qwen2/tokenizer.json", folder)
    with torch.device("meta"):
        tensors = AutoModelForCausalLM.from_config(config).state_dict()
    header, end = {}, 0
    for name, tensor in tensors.items():
        start, end = end, end + 2 * tensor.numel()
        header[name] = {"dtype": "BF16", "shape": list(tensor.shape), "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    with (folder / "model.safetensors").open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        file.truncate(file.tell() + end)
    return f"model={folder}", end


def run_steps(product, count, *settings):
    """Leaves the job running, so that it exports no model."""
    run = product.start_endless_run(*ON_GPUS, *settings)
    for _ in range(count - 1):
        assert any(line.startswith("step") for line in run.stdout), run.stderr.read()


def test_a_violation_fails_the_simulation_though_its_command_succeeds():
    command = 'echo "a violation" >"$SIMULATED_GPUS_FOLDER/violations"'
    result = subprocess.run(
        [ROOT / "tests/with-simulated-gpus", "1", "sh", "-c", command],
        capture_output=True,
        text=True,
    )
    assert result.returncode == 1
    assert "a violation" in result.stderr


@pytest.mark.parametrize(
    "layout",
    [
        ["policy.parallel={dp: 2, tp: 2, zero: 3}"],
        ["policy.parallel={dp: 2, zero: 1}", "algorithm=ppo", "policy.offload=true"],
        full(["policy.parallel={dp: 2, tp: 2}"]),
        full(["policy.parallel={cp: 2, pp: 2, zero: 2}"]),
    ],
)
def test_a_killed_rank_recovers_to_the_same_bits(product, layout):
    job = [*ON_GPUS, "precision=bf16", *layout, "steps=4"]
    product.run(*job, "recovery.max_restarts=1", "--inject=crash:policy/1@3")
    recovery = product.only_error()["recovery"]
    assert (recovery["source"], recovery["step"]) == ("the snapshot", 2)
    assert outcome(product.out) == undisturbed(product, *job)


def test_a_changed_weight_on_a_gpu_is_named_and_undone(product):
    job = [*ON_GPUS, "precision=bf16", "policy.parallel.dp=2", "steps=3"]
    product.run(*job, "recovery.max_restarts=1", "--inject=corrupt:policy/1@2")
    error = product.only_error()
    assert (error["kind"], labels(error["culprits"])) == ("SILENT_CORRUPTION", {"policy/1"})
    assert outcome(product.out) == undisturbed(product, *job)


def test_a_second_fault_while_the_shards_are_gathered_loses_nothing(product, simulation):
    job = [*ON_GPUS, "policy.parallel.dp=3", "steps=4"]
    stall = simulation.write("gathers_stall")
    faults = ["recovery.max_restarts=2", "--inject=crash:policy/2@3"]
    run = product.start("run", product.job, *job, *faults, "--out", product.out)
    product.env["RANKHERD_CONTROLLER"] = run.stdout.readline().split()[3].rstrip(",")
    wait_for(lambda: simulation.total("stalled_gathers") == 3)
    survivor = product.pid_of("policy", 1)
    aborted = simulation.counts()[survivor].aborted_communicators
    os.kill(product.pid_of("policy", 0), signal.SIGKILL)
    wait_for(lambda: simulation.counts()[survivor].aborted_communicators > aborted)
    stall.unlink()
    product.finish(run)
    assert [error["recovery"]["step"] for error in product.errors()] == [2, 2]
    assert outcome(product.out) == undisturbed(product, *job)


def test_state_that_is_damaged_between_the_replicas_is_not_trained_on(product, simulation):
    simulation.write("gathers_are_damaged")
    faults = ["recovery.max_restarts=1", "--inject=crash:policy/1@2"]
    product.run(*ON_GPUS, "policy.parallel.dp=2", *faults, status=1)
    error = product.errors()[-1]
    assert error["kind"] == "DEVICE_ERROR"
    assert "failed in restore: the weights that it got have another" in error["summary"]
    assert len(product.metrics()) == 1


@pytest.mark.parametrize("layout", ["{dp: 1}", "{dp: 2, zero: 1}"])
def test_offload_moves_its_state_through_pinned_memory(product, simulation, layout):
    shape = QWEN2_7B | {"hidden_size": 224, "intermediate_size": 1024, "vocab_size": 304}
    model, size = model_of_zeros(product, shape | {"num_hidden_layers": 4})
    settings = ["precision=bf16", "policy.offload=true", "reference.offload=true"]
    small = ["data.chat_template=none", "rollout.max_new_tokens=2", f"policy.parallel={layout}"]
    run_steps(product, 1, model, *settings, *small)
    before, first = simulation.total("pageable_bytes"), len(product.metrics())
    wait_for(lambda: len(product.metrics()) > first + 1)
    moved = simulation.total("pageable_bytes") - before
    assert 0 < moved / (len(product.metrics()) - first) < size / 20


def test_fp32_stays_fp32_where_the_environment_asks_for_tf32(product, simulation):
    product.env["TORCH_ALLOW_TF32_CUBLAS_OVERRIDE"] = "1"
    product.run(*ON_GPUS, "steps=1")
    assert simulation.total("launches") > 1000
    assert simulation.total("tf32_products") == 0


def test_ucx_leaves_its_cuda_modules_unloaded(product):
    run_steps(product, 1, "policy.parallel.dp=2", "env={UCX_MODULE_LOG_LEVEL: warn}")
    log = product.call("logs", product.status()["jobs"][0]["id"], "--actor=policy/0").stdout
    assert "module 'cuda' is disabled" in log
    assert "loading module 'cuda'" not in log


DECODING = [*ON_GPUS, "precision=bf16", "rollout={max_new_tokens: 9, ignore_eos: true}"]
TWO_WAYS = ["policy.parallel.tp=2", "rollout.parallel.tp=2"]
EXPERTS = f"model={FIXTURES / 'qwen3_moe'}"


def test_graphs_decode_experts_under_tp_and_give_the_tokens_of_single_launches(product, simulation):
    job = [
        *DECODING,
        EXPERTS,
        *TWO_WAYS,
        "steps=2",
        "reference.offload=true",
        "policy.offload=true",
    ]
    product.run(*job)
    assert simulation.total("graph_launches") >= 2 * 2 * 8
    assert outcome(product.out) == undisturbed(product, *job, "rollout.cuda_graphs=false")


def test_a_rank_that_dies_while_its_peer_is_in_a_graph_costs_no_step(product, simulation):
    job = [*DECODING, *TWO_WAYS, "steps=3", "rollout.max_new_tokens=40"]
    run = product.start("run", product.job, *job, "recovery.max_restarts=1", "--out", product.out)
    product.env["RANKHERD_CONTROLLER"] = run.stdout.readline().split()[3].rstrip(",")
    wait_for(lambda: simulation.total("graph_launches") > 20)
    survivor = product.pid_of("policy", 0)
    os.kill(product.pid_of("policy", 1), signal.SIGKILL)
    product.finish(run)
    error = product.only_error()
    assert (error["kind"], error["culprits"][0]["rank"]) == ("WORKER_CRASHED", 1)
    # It ran the graphs of all steps, so its process was not replaced.
    assert simulation.counts()[survivor].graph_launches > 2 * 39
    assert outcome(product.out) == undisturbed(product, *job)


def test_a_gpu_that_stops_within_a_graph_ends_the_job_at_its_deadline(product, simulation):
    job = [*DECODING, *TWO_WAYS, "rollout.max_new_tokens=400", "timeouts.progress=3s"]
    run = product.start("run", product.job, *job, "recovery.max_restarts=0", "--out", product.out)
    product.env["RANKHERD_CONTROLLER"] = run.stdout.readline().split()[3].rstrip(",")
    wait_for(lambda: simulation.total("graph_launches") > 20)
    simulation.write(f"graphs_stall.{product.pid_of('policy', 1)}")
    product.finish(run, status=1)
    error = product.only_error()
    assert (error["kind"], error["phase"]) == ("NETWORK_FAULT", "generate")


@pytest.mark.parametrize(
    ("fault", "warning"),
    [
        ("a_kernel_is_wrong", "the kernel for SwiGLU backward differs from ATen"),
        ("graphs_are_wrong", "a CUDA graph gave a wrong result; the worker goes on without"),
    ],
)
def test_a_worker_does_without_what_is_wrong_on_its_gpu(product, simulation, fault, warning):
    simulation.write(fault)
    result = product.run(*ON_GPUS, "steps=2", "log.gradients=true")
    assert f"warning: policy/0: {warning}" in result.stdout + result.stderr
    assert assert_replays(product.out, steps=2).first_gradient_error < 1e-4


def test_a_kernel_that_breaks_the_gpu_is_named_with_the_way_around_it(product, simulation):
    simulation.write("a_kernel_faults")
    product.run(*ON_GPUS, "recovery.max_restarts=0", status=1)
    error = product.only_error()
    assert error["kind"] == "DEVICE_ERROR"
    assert "the kernel for SwiGLU backward" in error["summary"]
    assert "RANKHERD_GPU_KERNELS" in error["hint"]
    product.out = product.folder / "by-aten"
    product.run(*ON_GPUS, "steps=1", "env={RANKHERD_GPU_KERNELS: '0'}")


@pytest.mark.parametrize("placement", ["colocated", "separate"])
def test_graphs_are_kept_across_steps_and_follow_the_weights(product, simulation, placement):
    job = [*ON_GPUS, "precision=bf16", f"placement={placement}", "optimizer.lr=0.01"]
    job.append("rollout={max_new_tokens: 8, ignore_eos: true}")
    product.run(*job, "steps=1")
    captures, launches = simulation.total("graph_captures"), simulation.total("graph_launches")
    # A worker first tries a graph of its own, and launches that twice.
    assert (captures, launches) == (1 + 1, 2 + 7)
    product.out = product.folder / "longer"
    product.run(*job, "steps=4")
    assert simulation.total("graph_captures") == 2 * captures
    assert simulation.total("graph_launches") == launches + 2 + 4 * 7
    assert max(step["training/rollout_probs_diff_max"] for step in product.metrics()) < 0.02


def test_a_worker_runs_on_the_numa_node_of_its_gpu(product, simulation):
    allowed = sorted(os.sched_getaffinity(0))
    if len(allowed) < 2:
        pytest.skip("needs two CPUs")
    half = allowed[len(allowed) // 2 :]
    simulation.write("gpu1.cpus", " ".join(map(str, half)))
    simulation.write("gpu0.cpus", "1000")
    run_steps(product, 1, "policy.parallel.dp=2")
    assert psutil.Process(product.pid_of("policy", 1)).cpu_affinity() == half
    # None of the CPUs near GPU 0 is the agent's to give.
    assert psutil.Process(product.pid_of("policy", 0)).cpu_affinity() == allowed
    assert psutil.Process(product.pid_of("driver")).cpu_affinity() == allowed


def test_workers_are_not_crowded_onto_one_numa_node(product, simulation):
    allowed = sorted(os.sched_getaffinity(0))
    for gpu in range(2):
        simulation.write(f"gpu{gpu}.cpus", " ".join(map(str, allowed[len(allowed) // 2 :])))
    run_steps(product, 1, "policy.parallel.dp=2")
    assert psutil.Process(product.pid_of("policy", 1)).cpu_affinity() == allowed


LONG = ["data.prompts_per_step=16", "grpo.samples_per_prompt=8", "rollout.max_new_tokens=128"]
# Most of a micro-batch's memory is then the padding that flash attention gives each segment.
SHORT = ["data.prompts_per_step=16", "grpo.samples_per_prompt=128", "rollout.max_new_tokens=2"]


@pytest.mark.parametrize(
    ("layers", "settings"),
    [
        pytest.param(2, LONG, id="2 layers"),
        pytest.param(2, SHORT, id="2 layers, short responses"),
        pytest.param(
            28, [*LONG, "policy.parallel={dp: 4, zero: 3}"], id="zero 3", marks=pytest.mark.full
        ),
        pytest.param(
            28,
            [*LONG, "policy.parallel={tp: 4, sp: true}", "rollout.parallel.tp=4"],
            id="tp 4",
            marks=pytest.mark.full,
        ),
    ],
)
def test_plan_is_near_what_the_allocator_reserves_at_the_7b_shape(
    product, simulation, layers, settings
):
    product.env["SIMULATED_GPUS_SKIP_VALUES"] = "1"
    model, _ = model_of_zeros(product, QWEN2_7B | {"num_hidden_layers": layers})
    data = product.write_rows("rows.jsonl", [{"prompt": f"{n} {n + 16} " * 256} for n in range(16)])
    rows = f"data={{train: {data}, chat_template: none, overlong: truncate}}"
    job = [model, rows, "data.max_prompt_tokens=256", "rollout.ignore_eos=true", *settings]
    job += ["precision=bf16", "policy.micro_batch_tokens=8192"]
    run_steps(product, 2, *job)
    report = product.call("plan", product.job, *job, *ON_GPUS[:2], "--json").stdout
    planned = max(json.loads(report)["roles"]["policy"]["peak_bytes"].values())
    reserved = max(counts.peak_reserved_bytes for counts in simulation.counts().values())
    print(f"planned {planned / 2**30:.1f} GiB, reserved {reserved / 2**30:.1f} GiB")
    assert math.isclose(planned, reserved, abs_tol=0.2 * reserved)
