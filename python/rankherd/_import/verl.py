"""This module translates the settings of verl 0.9's PPO trainer."""

from typing import Any

from rankherd._import.translation import Settings, Translation, as_list, local_path

# These are the defaults that are read, and those of settings that rankherd has only in this form.
DEFAULTS: Settings = {
    "data.train_batch_size": 1024,
    "data.max_prompt_length": 512,
    "data.max_response_length": 512,
    "data.truncation": "error",
    "data.reward_fn_key": "data_source",
    "data.return_raw_chat": True,
    "model.enable_gradient_checkpointing": True,
    "model.lora_alpha": 16,
    "model.lora.alpha": 32,
    "model.target_modules": "all-linear",
    "actor.strategy": "fsdp",
    "actor.shuffle": False,
    "actor.ppo_mini_batch_size": 256,
    "actor.ppo_max_token_len_per_gpu": 16384,
    "actor.clip_ratio": 0.2,
    "actor.clip_ratio_low": 0.2,
    "actor.clip_ratio_high": 0.2,
    "actor.grad_clip": 1.0,
    "actor.kl_loss_coef": 0.001,
    "actor.kl_loss_type": "low_var_kl",
    "actor.loss_agg_mode": "token-mean",
    "actor.policy_loss.loss_mode": "vanilla",
    "actor.optim.optimizer": "AdamW",
    "actor.optim.lr_scheduler_type": "constant",
    "rollout.n": 1,
    "rollout.top_k": -1,
    "rollout.do_sample": True,
    "rollout.dtype": "bfloat16",
    "rollout.tensor_model_parallel_size": 2,
    "rollout.multi_turn.enable": False,
    "rollout.val_kwargs.top_k": -1,
    "algorithm.adv_estimator": "gae",
    "algorithm.gamma": 1.0,
    "algorithm.lam": 1.0,
    "algorithm.norm_adv_by_std_in_grpo": True,
    "algorithm.use_kl_in_reward": False,
    "algorithm.kl_penalty": "kl",
    "algorithm.kl_ctrl.type": "fixed",
    "algorithm.kl_ctrl.kl_coef": 0.001,
    "algorithm.rollout_correction.rollout_is_threshold": 2.0,
    "reward.num_workers": 8,
    "reward.reward_manager.name": "naive",
    "reward.custom_reward_function.name": "compute_score",
    "trainer.total_epochs": 30,
    "trainer.project_name": "verl_examples",
    "trainer.logger": ["console", "wandb"],
    "trainer.n_gpus_per_node": 8,
    "trainer.save_freq": -1,
    "trainer.test_freq": -1,
    "trainer.val_before_train": True,
    "trainer.val_only": False,
    "trainer.critic_warmup": 0,
    "trainer.v1.trainer_mode": "sync",
}
# These settings change only how fast verl is, or how much memory it takes.
NEEDLESS = (
    r"micro_batch_size|max_token_len|use_dynamic_bsz|use_remove_padding|use_fused_kernels|use_liger"
    r"|use_shm|trust_remote_code|torch_compile|offload|profiler|dataloader_num_workers|_workers$"
    r"|^ray_|nccl_timeout|balance_batch|log_val_generations|entropy_(checkpointing|from_logits)"
    r"|^ref\.|^critic\.(fsdp|megatron|strategy|model\.(fsdp|enable_gradient))|^model_engine$"
    r"|^actor\.fsdp_config\.(fsdp_size|forward_prefetch|reshard|wrap_policy)|val_batch_size"
    r"|^rollout\.(name|mode|gpu_memory_utilization|enforce_eager|free_cache_engine|load_format"
    r"|max_num_|max_model_len|enable_chunked|enable_prefix|layered_summon|disable_log|engine_kwargs"
    r"|calculate_log_probs|checkpoint_engine)"
)
_LOSSES = ("token-mean", "seq-mean-token-mean", "seq-mean-token-sum-norm")


def _paths(files: Any) -> Any:
    return list(map(local_path, files)) if isinstance(files, list) else files and local_path(files)


def _translate_data(t: Translation) -> None:
    model = t.get("model.path")
    t.set("model", model and local_path(model, may_be_name=True))
    t.set("data.train", _paths(t.get("data.train_files")))
    t.set("data.validation", _paths(t.get("data.val_files")))
    steps = t.number("trainer.total_training_steps")
    t.set("steps" if steps else "epochs", steps or t.get("trainer.total_epochs"))
    t.get("trainer.total_epochs")
    if t.get("data.filter_overlong_prompts"):
        t.set("data.overlong", "drop")
        t.get("data.truncation")
    else:
        t.set("data.overlong", t.choose("data.truncation", {"error": "error", "left": "truncate"}))
    t.set("rollout.top_k", max(0, t.number("rollout.top_k")) or None)


def _translate_reward(t: Translation) -> None:
    def own(name: str) -> Any:
        return t.get(f"reward.custom_reward_function.{name}", f"custom_reward_function.{name}")

    data = t.job["data"]
    files = [*as_list(data.get("train", "")), *as_list(data.get("validation", []))]
    reward: dict[str, Any]
    if own("path"):
        reward = {"python": f"{local_path(own('path'))}:{own('name')}"}
        reward["workers"] = t.get("reward.num_workers")
        kwargs = t.section("custom_reward_function.reward_kwargs")
        if kwargs := kwargs | t.section("reward.custom_reward_function.reward_kwargs"):
            reward["kwargs"] = kwargs
    elif t.get("reward.reward_model.enable", "reward_model.enable"):
        model = t.get("reward.reward_model.model_path", "reward_model.model.path")
        reward = {"model": model and local_path(model, may_be_name=True)}
    elif all("gsm8k" in file for file in files):
        reward = {"builtin": "gsm8k", "strict": True}
        t.notes.append("the reward is verl's for GSM8K, because the paths of all data name that")
    else:
        reward = {"python": "verl.utils.reward_score:default_compute_score"}
        t.notes.append("the reward is verl's own, so set `interpreter` to a Python that has verl")
    t.set("reward", [reward])
    buffer = t.section("reward_model.reward_kwargs.overlong_buffer_cfg")
    buffer |= t.section("reward.reward_kwargs.overlong_buffer_cfg")
    if buffer.get("enable"):
        t.set("grpo.overlong_buffer", buffer.get("len"))
        t.set("grpo.overlong_penalty", buffer.get("penalty_factor"))


def _translate_algorithm(t: Translation) -> None:
    estimator = t.choose("algorithm.adv_estimator", {own: own for own in ("gae", "grpo", "rloo")})
    t.set("grpo.kl_coef", t.get("actor.kl_loss_coef") if t.get("actor.use_kl_loss") else 0)
    t.get("actor.kl_loss_coef")
    if estimator == "gae":
        t.set("algorithm", "ppo")
        for ours, theirs in [
            ("ppo.gamma", "algorithm.gamma"),
            ("ppo.lam", "algorithm.lam"),
            ("ppo.value_clip", "critic.cliprange_value"),
            ("critic.lr", "critic.optim.lr"),
        ]:
            t.set(ours, t.get(theirs))
        t.notes.append("the critic takes the actor's schedule, warm-up, weight decay and clipping")
        critic = t.get("critic.model.path")
        t.set("critic.model", critic and local_path(critic, may_be_name=True))
    elif estimator == "grpo" and not t.get("algorithm.norm_adv_by_std_in_grpo"):
        t.set("grpo.advantage", "dr-grpo")
    else:
        t.set("grpo.advantage", estimator)
    if t.get("algorithm.use_kl_in_reward") and (estimator != "gae" or t.get("actor.use_kl_loss")):
        t.lose("algorithm.use_kl_in_reward", "only PPO has it, and then in place of the KL loss")
    elif t.get("algorithm.use_kl_in_reward"):
        t.set("ppo.kl_in_reward", True)
        t.set("grpo.kl_coef", t.get("algorithm.kl_ctrl.kl_coef"))
    t.get("algorithm.kl_ctrl.kl_coef")

    for side in ("low", "high"):
        own = t.exactly(f"actor.clip_ratio_{side}")
        t.set(f"grpo.clip_{side}", t.get("actor.clip_ratio") if own is None else own)
    objectives = {"vanilla": "ppo", "gspo": "gspo", "cispo": "cispo"}
    t.set("grpo.objective", objective := t.choose("actor.policy_loss.loss_mode", objectives))
    t.set("grpo.loss", t.choose("actor.loss_agg_mode", {loss: loss for loss in _LOSSES}))
    if objective == "gspo":
        t.set("grpo.loss", "seq-mean-token-mean")
        t.notes.append("verl's GSPO always uses seq-mean-token-mean, whatever loss_agg_mode says")
    if t.choose("algorithm.rollout_correction.rollout_is", {None: False, "token": True}):
        t.set("grpo.importance_cap", t.get("algorithm.rollout_correction.rollout_is_threshold"))
    if t.get("algorithm.filter_groups.enable"):
        batches = t.number("algorithm.filter_groups.max_num_gen_batches") or 0
        t.set("grpo.drop_equal_groups", True)
        t.set("grpo.refill_rounds", batches - 1 if batches > 0 else 1024)
        t.choose("algorithm.filter_groups.metric", dict.fromkeys([None, "score", "seq_reward"]))
    prompts = t.number("data.train_batch_size")
    t.set("grpo.mini_batch_prompts", min(t.number("actor.ppo_mini_batch_size"), prompts))

    schedule = "actor.optim." + (
        "warmup_style" if t.get("actor.optim.warmup_style") else "lr_scheduler_type"
    )
    t.set("optimizer.schedule", t.choose(schedule, {"constant": "constant", "cosine": "cosine"}))
    warmup = t.number("actor.optim.lr_warmup_steps") or 0
    ratio = t.number("actor.optim.lr_warmup_steps_ratio") or 0
    if warmup <= 0 < ratio and "steps" not in t.job:
        t.lose("actor.optim.lr_warmup_steps_ratio", "set optimizer.warmup_steps, a number of steps")
    elif warmup > 0 or ratio > 0:
        t.set("optimizer.warmup_steps", warmup if warmup > 0 else int(ratio * t.job["steps"]))


def _translate_layout(t: Translation) -> None:
    # FSDP shards everything, and Megatron only the optimizer.
    splits_model = bool(t.job["policy"].get("parallel", {}).keys() - {"cp"})
    t.set("policy.parallel.zero", 1 if t.get("actor.strategy") == "megatron" or splits_model else 3)
    if t.get("actor.use_dynamic_bsz"):
        t.set("policy.micro_batch_tokens", t.get("actor.ppo_max_token_len_per_gpu"))
    offloads = (
        "fsdp_config.param_offload",
        "fsdp_config.optimizer_offload",
        "megatron.param_offload",
    )
    t.set("policy.offload", True in [t.get(f"actor.{key}") for key in offloads] or None)
    if t.job["grpo"]["kl_coef"]:
        offload = t.get("ref.fsdp_config.param_offload", "ref.megatron.param_offload")
        t.set("reference.offload", offload or None)
    if adapter := t.get("model.lora_adapter_path"):
        t.set("policy.lora.adapter", local_path(adapter))
    elif rank := t.get("model.lora_rank", "model.lora.rank"):
        t.set("policy.lora.rank", rank)
        t.set(
            "policy.lora.alpha",
            t.get("model.lora_alpha" if t.get("model.lora_rank") else "model.lora.alpha"),
        )
        t.set("policy.lora.targets", t.get("model.target_modules"))


def _translate_records(t: Translation) -> None:
    t.set("validation.every", max(0, t.number("trainer.test_freq")))
    temperature = t.get("rollout.val_kwargs.temperature")
    t.set("validation.temperature", temperature if t.get("rollout.val_kwargs.do_sample") else None)
    if "validation" not in t.job["data"]:
        del t.job["validation"]
    every, keep = max(0, t.number("trainer.save_freq")), t.get("trainer.max_actor_ckpt_to_keep")
    t.set("checkpoint", {"every": every} | ({"keep": keep} if keep else {"keep_every": every}))
    t.set("log.samples", bool(t.get("trainer.rollout_data_dir")) or None)
    loggers, project = as_list(t.get("trainer.logger")), t.get("trainer.project_name")
    if "wandb" in loggers:
        t.set("log.wandb", {"project": project})
        t.notes.append("log.wandb needs an `interpreter` that has the package wandb")
    if any(logger not in ("console", "wandb", "tensorboard", "file") for logger in loggers):
        t.lose("trainer.logger", "rankherd logs only to files, TensorBoard and Weights & Biases")


def translate(given: Settings) -> Translation:
    short = {key.removeprefix("actor_rollout_ref."): value for key, value in given.items()}
    t = Translation("verl", short, DEFAULTS)
    t.copy_alike()
    for part in (
        _translate_data,
        _translate_reward,
        _translate_algorithm,
        _translate_layout,
        _translate_records,
    ):
        part(t)
    return t
