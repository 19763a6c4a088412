"""`rankherd import`, and data sets by name. The settings are those of verl's and TRL's examples."""

import json
import runpy
import subprocess

import pytest
import yaml
from product import FIXTURES, ROOT, cases

MODEL = FIXTURES / "qwen3"
ACTOR, ROLLOUT = "actor_rollout_ref.actor", "actor_rollout_ref.rollout"
GRPO = f"""algorithm.adv_estimator=grpo data.train_batch_size=1024 data.max_response_length=1024
data.filter_overlong_prompts=True data.truncation=error {ACTOR}.optim.lr=1e-6 {ROLLOUT}.n=5
{ACTOR}.ppo_mini_batch_size=256 {ACTOR}.ppo_micro_batch_size_per_gpu=32 {ACTOR}.use_kl_loss=True
{ACTOR}.kl_loss_coef=0.001 {ACTOR}.kl_loss_type=low_var_kl {ACTOR}.entropy_coeff=0
{ROLLOUT}.gpu_memory_utilization=0.6 actor_rollout_ref.ref.fsdp_config.param_offload=True
algorithm.use_kl_in_reward=False trainer.critic_warmup=0 trainer.logger=["console"]
trainer.save_freq=20 trainer.test_freq=5 trainer.total_epochs=15 {ROLLOUT}.name=vllm"""
# Each case has its settings, some keys of the job, and the settings that cannot be carried over.
VERL = {
    "grpo": (
        GRPO,
        {
            "grpo.kl_coef": 0.001,
            "optimizer.lr": 1e-6,
            "data.overlong": "drop",
            "epochs": 15,
            "checkpoint.keep_every": 20,
            "policy.parallel.zero": 3,
        },
        [],
    ),
    "ppo": (
        "critic.optim.lr=1e-5 algorithm.use_kl_in_reward=True algorithm.kl_ctrl.kl_coef=0.01 "
        "trainer.critic_warmup=10",
        {
            "algorithm": "ppo",
            "grpo.samples_per_prompt": 1,
            "ppo.kl_in_reward": True,
            "grpo.kl_coef": 0.01,
            "rollout.max_new_tokens": 512,
            "validation.before_training": True,
        },
        ["trainer.critic_warmup"],
    ),
    "dapo": (
        f"{GRPO} {ACTOR}.use_kl_loss=False {ACTOR}.clip_ratio_high=0.28 {ACTOR}.clip_ratio_c=10.0 "
        "algorithm.filter_groups.enable=True algorithm.filter_groups.max_num_gen_batches=10 "
        "algorithm.filter_groups.metric=acc +reward.reward_kwargs.overlong_buffer_cfg.enable=True "
        f"+reward.reward_kwargs.overlong_buffer_cfg.len=512 {ACTOR}.optim.lr_warmup_steps=10 "
        f"{ROLLOUT}.val_kwargs.do_sample=True {ROLLOUT}.val_kwargs.temperature=1.0 "
        f"{ROLLOUT}.val_kwargs.top_p=0.7",
        {
            "grpo.kl_coef": 0,
            "grpo.clip_high": 0.28,
            "grpo.refill_rounds": 9,
            "grpo.overlong_buffer": 512,
            "validation.top_p": 0.7,
            "optimizer.warmup_steps": 10,
        },
        ["algorithm.filter_groups.metric"],
    ),
    "gspo": (
        f"{GRPO} {ACTOR}.policy_loss.loss_mode=gspo "
        f"{ACTOR}.clip_ratio_low=3e-4 "
        f"{ACTOR}.use_dynamic_bsz=True {ACTOR}.ulysses_sequence_parallel_size=2",
        {
            "grpo.objective": "gspo",
            "grpo.loss": "seq-mean-token-mean",
            "grpo.clip_low": 3e-4,
            "policy.micro_batch_tokens": 16384,
            "policy.parallel.cp": 2,
        },
        [],
    ),
    "dr_grpo": (
        f"{GRPO} algorithm.norm_adv_by_std_in_grpo=False "
        f"{ACTOR}.loss_agg_mode=seq-mean-token-sum-norm",
        {"grpo.advantage": "dr-grpo", "grpo.loss": "seq-mean-token-sum-norm"},
        [],
    ),
    "rloo": (
        f"{GRPO} algorithm.adv_estimator=rloo algorithm.use_kl_in_reward=True",
        {"grpo.advantage": "rloo"},
        ["algorithm.use_kl_in_reward"],
    ),
    "lora": (
        f"{GRPO} actor_rollout_ref.model.lora_rank=64 actor_rollout_ref.model.lora_alpha=32 "
        f"{ROLLOUT}.layered_summon=True",
        {"policy.lora": {"rank": 64, "alpha": 32, "targets": "all-linear"}},
        [],
    ),
    "megatron": (
        f"{GRPO} model_engine=megatron {ACTOR}.megatron.tensor_model_parallel_size=2 "
        f"{ACTOR}.megatron.pipeline_model_parallel_size=2",
        {"policy.parallel": {"tp": 2, "pp": 2, "zero": 1}},
        [],
    ),
    "remax": (
        f"{GRPO} algorithm.adv_estimator=remax {ACTOR}.kl_loss_type=mse",
        {},
        ["algorithm.adv_estimator", "actor.kl_loss_type"],
    ),
    "multi_turn": (
        f"{GRPO} {ROLLOUT}.multi_turn.enable=True "
        f"{ROLLOUT}.multi_turn.tool_config_path=tools.yaml --config-name=multiturn",
        {},
        ["rollout.multi_turn.enable", "rollout.multi_turn.tool_config_path", "--config-name"],
    ),
}
TRL = {
    "defaults": (
        {},
        {
            "optimizer.schedule": "linear",
            "optimizer.weight_decay": 0,
            "grpo.kl_coef": 0,
            "seed": 42,
            "data.prompts_per_step": 1,
            "epochs": 3,
        },
        [],
    ),
    "lora": (
        {
            "use_peft": True,
            "learning_rate": "1e-5",
            "beta": 0.04,
            "max_steps": 100,
            "warmup_steps": 0.1,
            "num_iterations": 2,
            "gradient_accumulation_steps": 4,
        },
        {
            "steps": 50,
            "optimizer.warmup_steps": 5,
            "optimizer.lr": 1e-5,
            "data.prompts_per_step": 4,
            "policy.lora.targets": ["q_proj", "v_proj"],
        },
        ["lora_dropout", "use_bias_correction_kl"],
    ),
    "gspo": (
        {
            "importance_sampling_level": "sequence",
            "loss_type": "grpo",
            "epsilon": "3e-4",
            "steps_per_generation": 4,
            "use_vllm": True,
            "repetition_penalty": 1.1,
        },
        {
            "grpo.objective": "gspo",
            "grpo.clip_high": 3e-4,
            "data.prompts_per_step": 4,
            "grpo.mini_batch_prompts": 1,
        },
        ["vllm_importance_sampling_mode", "repetition_penalty"],
    ),
}


def imported(product, arguments, expected, lost):
    result = product.call("import", *arguments)
    job = yaml.safe_load(result.stdout)
    for key, value in expected.items():
        found = job
        for part in key.split("."):
            found = found[part]
        assert found == value, key
    prefix = "not carried over: "
    lines = [line for line in result.stderr.splitlines() if line.startswith(prefix)]
    assert sorted(line.removeprefix(prefix).partition("=")[0] for line in lines) == sorted(lost)
    return product.write("imported.yaml", result.stdout)


@pytest.fixture
def rows(product):
    return product.write_rows(
        "gsm8k.jsonl", [{"prompt": f"{n}?", "answer": n} for n in range(1024)]
    )


@pytest.mark.parametrize("name", cases(VERL, ["grpo", "ppo", "dapo", "gspo"]))
def test_a_command_line_of_verls_becomes_a_job_that_plan_accepts(product, rows, name):
    settings, expected, lost = VERL[name]
    inputs = [
        f"data.train_files=['{rows.name}']",
        f"data.val_files={rows}",
        f"actor_rollout_ref.model.path={MODEL}",
    ]
    command = ["verl", "python3", "-m", "verl.trainer.main_ppo", *inputs, *settings.split()]
    product.call("plan", imported(product, command, expected | {"data.train": [str(rows)]}, lost))


@pytest.mark.parametrize("name", TRL)
def test_a_config_of_trls_becomes_a_job_that_plan_accepts(product, rows, name):
    settings, expected, lost = TRL[name]
    config = {
        "model_name_or_path": str(MODEL),
        "dataset_name": "trl-lib/DeepMath-103K",
        "logging_steps": 1,
    } | settings
    product.write("config.yaml", "\n".join(f"{key}: {value}" for key, value in config.items()))
    product.write("mine.py", "def length(completions, **_): return list(map(len, completions))")
    expected = expected | {
        "data.train": "trl-lib/DeepMath-103K::train",
        "reward": [{"python": f"{product.folder}/mine.py:length"}],
    }
    job = imported(
        product, ["trl", "--config", "config.yaml", "--reward_funcs", "mine.length"], expected, lost
    )
    product.call("plan", job, f"data.train={rows}")


def test_a_script_is_read_and_not_run_and_its_job_trains(product, rows):
    script = f"""set -x  # it's a comment
    touch ran
    LENGTH=${{LENGTH:-4}}
    export DATA={rows}
    ACTOR=(
        {ACTOR}.optim.lr=$(cat lr)
        # {ACTOR}.ppo_epochs=9
    )
    MORE+=({ROLLOUT}.temperature=0.7 {ACTOR}.clip_ratio=0.1 {ACTOR}.clip_ratio_low=null)
    echo "two
    lines"
    python3 -m verl.trainer.main_ppo algorithm.adv_estimator=grpo data.train_files="$DATA" \\
        # data.shuffle=False \\
        +custom_reward_function.reward_kwargs.api_key=$JUDGE_KEY ~data.seed \\
        +trainer.hook=https://me:hidden@localhost \\
        actor_rollout_ref.model.path={MODEL} data.max_response_length=$((2 * (LENGTH + 1))) \\
        data.train_batch_size=2 {ROLLOUT}.n=2 {ROLLOUT}.tensor_model_parallel_size=1 \\
        trainer.logger=console \\
        custom_reward_function.path=mine.py trainer.n_gpus_per_node=1 "${{ACTOR[@]}}" $@
    """
    product.write("run.sh", script.replace("\n", "\r\n"))
    product.write("mine.py", "def compute_score(solution_str, api_key): return len(solution_str)")
    product.env["JUDGE_KEY"] = "hidden-0123456789"
    expected = {"rollout.max_new_tokens": 10, "steps": 2, "rollout.temperature": 0.7}
    expected |= {"grpo.clip_low": 0.1, "grpo.clip_high": 0.2}
    lost = [f"{ACTOR}.optim.lr", "~data.seed", "trainer.hook"]
    job = imported(product, ["verl", "run.sh", "trainer.total_training_steps=2"], expected, lost)
    assert "hidden" not in job.read_text() and "${env:JUDGE_KEY}" in job.read_text()
    product.call("run", job, "device=cpu", "reward.0.workers=1", "--out", product.out)
    assert len(product.metrics()) == 2 and not (product.folder / "ran").exists()
    product.write("trl.sh", "trl grpo --eval_strategy steps --learning_rate 5e-6\necho done")
    imported(product, ["trl", "trl.sh"], {"optimizer.lr": 5e-6, "validation.every": 10}, [])
    for arguments, words in [
        (["verl"], "no settings"),
        (["trl", "no.yaml"], "cannot read"),
        (["trl", "--num_generations=x"], "must be a number"),
    ]:
        assert words in product.call("import", *arguments, status=2).stderr


def test_the_migration_page_has_the_tables_of_the_importer():
    tool = runpy.run_path(str(ROOT / "tools/migration_tables.py"))
    page = tool["PAGE"].read_text()
    assert tool["with_current_tables"](page) == page


def test_a_data_set_by_name_needs_the_package(product):
    assert "has no package datasets" in product.run("data.train=openai/gsm8k:main", status=2).stderr
    assert "datasets" not in product.run("data.train=absent/train.jsonl", status=2).stderr


@pytest.fixture
def peers():
    script = f'root={ROOT}; . "$root/tools/environment.sh"; ensure_environment peers'
    return subprocess.check_output(["bash", "-c", script], text=True).strip()


@pytest.mark.full
def test_a_data_set_with_configs_is_loaded_by_datasets(isolated, peers):
    (isolated.folder / "sums").mkdir()
    splits = [{"split": split, "path": f"{split}.jsonl"} for split in ("train", "test")]
    header = yaml.safe_dump({"configs": [{"config_name": "small", "data_files": splits}]})
    isolated.write("sums/README.md", f"---\n{header}---\n")
    for split in ("train", "test"):
        isolated.write_rows(f"sums/{split}.jsonl", [{"prompt": f"{split} {n}"} for n in range(9)])
    isolated.env |= {"HF_HOME": str(isolated.folder / "hub"), "HF_DATASETS_OFFLINE": "1"}
    python = f"interpreter={peers}/bin/python"
    assert "small" in isolated.run(python, "data.train=sums:large", status=2).stderr
    isolated.run(python, "data.train=sums:small:train[:3]", "data.validation=sums:small")
    assert {s["prompt"].partition("train ")[2][0] for s in isolated.samples()} == set("012")
    isolated.call("eval", isolated.job, python, "data.validation=sums:small:test")
    assert (isolated.out / "validation.jsonl").read_text().count("test ") >= 9


@pytest.mark.full
def test_the_defaults_are_verls_and_trls_own(isolated, peers):
    source = f"""
import json, pathlib, sys, sysconfig
sys.path.insert(0, {str(ROOT / "python")!r})
from rankherd._import import arguments, trl as ours, verl
import trl
site = pathlib.Path(sysconfig.get_path("purelib"))
theirs = arguments.hydra_settings([str(site / "verl/trainer/config/_generated_ppo_trainer.yaml")])
theirs = {{key.removeprefix("actor_rollout_ref."): value for key, value in theirs.items()}}
wrong = [key for key, value in verl.DEFAULTS.items() if theirs[key] != value]
config = trl.GRPOConfig(use_cpu=True, bf16=False)
theirs = vars(trl.ModelConfig()) | vars(trl.ScriptArguments()) | vars(config)
print(json.dumps(wrong + [key for key, value in ours.DEFAULTS.items() if theirs[key] != value]))
"""
    process = isolated.start("-c", source, program=f"{peers}/bin/python")
    assert json.loads(isolated.finish(process).stdout.splitlines()[-1]) == []
