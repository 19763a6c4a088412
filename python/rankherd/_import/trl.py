"""This module translates the arguments of `trl grpo` in TRL 1.20."""

import math
from typing import Any

from rankherd._hosts.channel import InputError
from rankherd._import.translation import Settings, Translation, as_list, local_path

# These are the defaults that are read, and those of settings that rankherd has only in this form.
DEFAULTS: Settings = {
    "seed": 42,
    "num_train_epochs": 3.0,
    "max_steps": -1,
    "dataset_train_split": "train",
    "dataset_test_split": "test",
    "per_device_train_batch_size": 8,
    "gradient_accumulation_steps": 1,
    "num_generations": 8,
    "num_iterations": 1,
    "max_completion_length": 512,
    "temperature": 1.0,
    "top_p": 1.0,
    "top_k": 0,
    "repetition_penalty": 1.0,
    "beta": 0.0,
    "epsilon": 0.2,
    "loss_type": "dapo",
    "scale_rewards": "group",
    "importance_sampling_level": "token",
    "lr_scheduler_type": "linear",
    "weight_decay": 0.0,
    "adam_beta1": 0.9,
    "adam_beta2": 0.999,
    "gradient_checkpointing": True,
    "vllm_mode": "colocate",
    "vllm_importance_sampling_correction": True,
    "vllm_importance_sampling_mode": "sequence_mask",
    "vllm_importance_sampling_clip_max": 3.0,
    "use_bias_correction_kl": True,
    "lora_r": 16,
    "lora_alpha": 32,
    "lora_dropout": 0.05,
    "save_strategy": "steps",
    "save_steps": 500,
    "eval_strategy": "no",
    "logging_steps": 10,
    "dtype": "float32",
    "push_to_hub": False,
}
# These settings change only how fast TRL is, how much memory it takes, or what it prints.
NEEDLESS = (
    r"^(logging_|log_level|dataloader_|vllm_(gpu_memory|server|enable_sleep|max_model|group)|ddp_"
    r"|attn_implementation|use_liger|remove_unused_columns|gradient_checkpointing_kwargs"
    r"|torch_(compile|empty)|trust_remote_code|overwrite_output_dir|do_(train|eval)$"
    r"|per_device_eval_batch_size|num_completions_to_print|disable_dropout|ds3_|lora_task_type"
    r"|compute_environment|distributed_type|mixed_precision|machine_rank|main_|rdzv_|tpu_|use_cpu$"
    r"|same_network|downcast_bf16|debug$|(deepspeed|fsdp)_config\.)"
)
_LOSSES = {
    "dapo": "token-mean",
    "grpo": "seq-mean-token-mean",
    "dr_grpo": "seq-mean-token-sum-norm",
    "cispo": "token-mean",
}
# No ratio of probabilities gets near this, so it turns the dual clip off.
_NO_DUAL_CLIP = 1e30


def _translate_batches(t: Translation) -> float:
    """Returns the number of TRL's optimizer steps in one of rankherd's steps."""
    processes, machines = t.number("num_processes") or 1, t.number("num_machines") or 1
    if t.get("num_processes") is None:
        t.notes.append("the batch is that of one process; pass --num_processes for more")
        if machines > 1:
            t.lose("num_machines", "it needs --num_processes")
    else:
        t.set("resources", {"nodes": machines, "slots_per_node": processes // machines})
    group, accumulated = t.number("num_generations"), t.number("gradient_accumulation_steps")
    at_once = t.number("per_device_train_batch_size") * processes
    passes = t.number("steps_per_generation") or accumulated
    generated, updated = (
        t.number("generation_batch_size") or at_once * passes,
        at_once * accumulated,
    )
    if min(group, generated, updated) < 1 or generated % group:
        raise InputError(f"num_generations must divide the {generated} samples of a batch")
    t.set("data.prompts_per_step", generated // group)
    if updated % group or updated > generated:
        t.lose("gradient_accumulation_steps", "an update takes whole groups of one step's samples")
        updated = generated
    t.set("grpo.mini_batch_prompts", updated // group)
    return float(generated / updated * t.number("num_iterations"))


def _translate_schedule(t: Translation, updates: float) -> None:
    def in_steps(key: str) -> int | None:
        """TRL takes a number below 1 for a share of the run."""
        count = t.number(key) or 0
        if 0 < count < 1 and "steps" not in t.job:
            t.lose(key, "rankherd needs a number of steps")
            return None
        return math.ceil(count * t.job["steps"] if 0 < count < 1 else count / updates)

    epochs = t.number("num_train_epochs")
    if t.number("max_steps") > 0:
        t.set("steps", math.ceil(t.number("max_steps") / updates))
    else:
        t.set("epochs", math.ceil(epochs))
        if epochs != math.ceil(epochs):
            t.lose("num_train_epochs", "rankherd trains whole epochs; set `steps`")
    schedules = {own: own for own in ("constant", "linear", "cosine")}
    t.set(
        "optimizer.schedule",
        t.choose("lr_scheduler_type", schedules | {"constant_with_warmup": "constant"}),
    )
    warmup = in_steps("warmup_steps") or in_steps("warmup_ratio")
    t.set(
        "optimizer.warmup_steps",
        None if t.get("lr_scheduler_type") == "constant" else warmup or None,
    )
    t.set("optimizer.betas", [t.get("adam_beta1"), t.get("adam_beta2")])
    if updates > 1:
        t.notes.append(f"one step makes {updates:g} updates, which share its learning rate")

    saves = t.choose("save_strategy", {"steps": True, "no": False, False: False}, True)
    every, keep = in_steps("save_steps") if saves else 0, t.get("save_total_limit")
    t.set("checkpoint", {"every": every} | ({"keep": keep} if keep else {"keep_every": every}))
    if t.choose("eval_strategy", {"steps": True, "no": False, False: False}, True):
        t.set("data.validation", _dataset(t, "dataset_test_split"))
        # Without eval_steps, transformers evaluates as often as it logs.
        t.set(
            "validation.every",
            in_steps("eval_steps") or math.ceil(float(t.exactly("logging_steps") or 0) / updates),
        )
        t.set("validation.before_training", t.get("eval_on_start"))
        t.set("validation.samples", t.get("num_generations_eval") or t.get("num_generations"))
        t.set("validation.temperature", t.get("temperature"))
        t.set("validation.top_p", t.get("top_p"))
        t.set("checkpoint.keep_best", 1 if t.get("load_best_model_at_end") else None)


def _dataset(t: Translation, split: str) -> str | None:
    name = t.get("dataset_name")
    config = t.get("dataset_config") or ""
    return f"{local_path(name, may_be_name=True)}:{config}:{t.get(split)}" if name else None


def _translate_rewards(t: Translation) -> None:
    model = t.get("reward_model_name_or_path")
    rewards: list[dict[str, Any]] = (
        [{"model": local_path(model, may_be_name=True)}] if model else []
    )
    for target in map(str, as_list(t.get("reward_funcs"))):
        module, _, name = target.rpartition(".")
        file = local_path(module.replace(".", "/") + ".py", may_be_name=True)
        rewards.append({"python": f"{file if file[0] == '/' else module or 'trl.rewards'}:{name}"})
    for reward, weight in zip(rewards, as_list(t.get("reward_weights")), strict=False):
        reward["weight"] = weight
    penalty = "trl.rewards:get_soft_overlong_punishment"
    if any(reward.get("python") == penalty for reward in rewards):
        rewards = [reward for reward in rewards if reward.get("python") != penalty]
        t.lose("reward_funcs", "for get_soft_overlong_punishment, set grpo.overlong_buffer")
    t.set("reward", rewards or None)
    t.notes.append("set `interpreter` to the Python that has datasets and the rewards' packages")


def _translate_loss(t: Translation) -> None:
    t.set("grpo.loss", t.choose("loss_type", _LOSSES))
    high = t.number("epsilon_high") or t.number("epsilon")
    t.set("grpo.clip_high", high)
    t.set(
        "grpo.objective",
        t.choose("importance_sampling_level", {"token": "ppo", "sequence": "gspo"}),
    )
    if t.get("loss_type") == "cispo":
        # TRL's epsilon_high is then the cap itself, and there is no lower one.
        t.job["grpo"] |= {"objective": "cispo", "clip_low": 1, "clip_high": max(0, high - 1)}
        if high < 1:
            t.lose("epsilon_high", "CISPO's cap cannot be below 1")
    t.job["grpo"].setdefault("dual_clip", _NO_DUAL_CLIP)
    scalings = {"group": "grpo", True: "grpo", "none": "dr-grpo", False: "dr-grpo"}
    t.set("grpo.advantage", t.choose("scale_rewards", scalings))
    if t.job["grpo"].get("advantage") == "grpo":
        t.notes.append("a group's deviation gets an epsilon of 1e-6, where TRL adds 1e-4")
    if t.get("beta") and t.exactly("use_bias_correction_kl"):
        t.lose("use_bias_correction_kl", "the KL term's gradient is that of TRL without it")
    if t.get("use_vllm") and t.get("vllm_importance_sampling_correction"):
        cap = t.get("vllm_importance_sampling_clip_max")
        t.set(
            "grpo.importance_cap",
            t.choose("vllm_importance_sampling_mode", {"token_truncate": cap}),
        )


def _translate_model(t: Translation) -> None:
    model = t.get("model_name_or_path")
    t.set("model", model and local_path(model, may_be_name=True))
    t.set("data.train", _dataset(t, "dataset_train_split"))
    t.notes.append("if the prompts are plain text, set data.chat_template: none, as TRL has it")
    t.set("rollout.top_k", max(0, t.number("top_k")) or None)
    t.set("precision", {True: "bf16", False: "fp32"}.get(t.get("bf16")))
    if t.get("vllm_mode") == "server" and t.get("use_vllm"):
        t.lose("vllm_mode", "the rollout shares the policy's GPUs; see `placement`")
    if t.get("deepspeed", "fsdp"):
        t.set("policy.parallel.zero", 3)
        t.notes.append("the config of DeepSpeed or FSDP is not read, and the job uses ZeRO 3")
    if t.exactly("dtype") not in (None, "float32"):
        t.lose("dtype", "the weights that are updated are always fp32")
    if t.exactly("max_completion_length") is None:
        t.lose("max_completion_length", "rollout.max_new_tokens must be a number")
    if t.get("use_peft"):
        targets = t.get("lora_target_modules") or ["q_proj", "v_proj"]
        t.set(
            "policy.lora",
            {"rank": t.get("lora_r"), "alpha": t.get("lora_alpha"), "targets": targets},
        )
        if t.exactly("lora_dropout"):
            t.lose("lora_dropout", "rankherd has no dropout")
    trackers = as_list(t.get("report_to"))
    t.set("log.wandb", {} if "wandb" in trackers else None)
    if any(tracker not in ("none", "wandb", "tensorboard") for tracker in trackers):
        t.lose("report_to", "rankherd logs only to files, TensorBoard and Weights & Biases")


def translate(given: Settings) -> Translation:
    t = Translation("trl", given, DEFAULTS)
    t.copy_alike()
    _translate_model(t)
    _translate_rewards(t)
    _translate_schedule(t, _translate_batches(t))
    _translate_loss(t)
    return t
