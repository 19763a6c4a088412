# This file says which settings of other frameworks correspond to each of rankherd's keys. `rankherd
# import` reads only settings that it lists, the hints for unknown keys are built from it, and
# tools/migration_tables.py writes the tables of docs/migration.md from it.
#
# `verl`, `nemo` and `trl` list keys, separated by spaces. verl's lack the prefix actor_rollout_ref.
# `same` names the frameworks whose value is taken as it is, from the first of the keys that is set.
# `also` lists further names, which get only a hint.
Model, data and rewards:
  name: {verl: trainer.experiment_name, trl: run_name, same: verl trl}
  model: {verl: model.path, nemo: policy.model_name, trl: model_name_or_path, also: model_path}
  seed: {verl: data.seed, nemo: grpo.seed, trl: seed, same: verl trl}
  steps: {verl: trainer.total_training_steps, nemo: grpo.max_num_steps, trl: max_steps}
  epochs: {verl: trainer.total_epochs, nemo: grpo.max_num_epochs, trl: num_train_epochs}
  data.train:
    verl: data.train_files
    nemo: data.train_data_path
    trl: dataset_name dataset_config dataset_train_split
    also: train_dataset
  data.validation: {verl: data.val_files, nemo: data.val_data_path, trl: dataset_test_split, also: eval_dataset}
  data.prompt_key: {verl: data.prompt_key, nemo: data.input_key, same: verl}
  data.answer_key: {nemo: data.output_key}
  data.image_key: {verl: data.image_key, same: verl}
  data.completion_key: {also: response_key}
  data.system_prompt: {nemo: data.system_prompt_file}
  data.chat_template_kwargs: {verl: data.apply_chat_template_kwargs, trl: chat_template_kwargs, same: verl trl}
  data.shuffle: {verl: data.shuffle, trl: shuffle_dataset, same: verl trl}
  data.prompts_per_step:
    verl: data.train_batch_size
    nemo: grpo.num_prompts_per_step
    trl: generation_batch_size steps_per_generation
    same: verl
    also: batch_size
  data.max_prompt_tokens:
    verl: data.max_prompt_length
    nemo: data.max_input_seq_length
    trl: max_prompt_length
    same: verl trl
    also: prompt_length
  data.overlong: {verl: data.filter_overlong_prompts data.truncation}
  reward: {verl: reward.custom_reward_function custom_reward_function, nemo: env, trl: reward_funcs reward_weights}
  reward.0.workers: {verl: reward.num_workers}
  reward.0.model:
    verl: reward.reward_model.model_path reward.reward_model.enable reward_model.model.path reward_model.enable
    nemo: env.reward_model
    trl: reward_model_name_or_path
    also: reward_model_path
  episode.tools: {verl: rollout.multi_turn.tool_config_path, trl: tools}
  episode.environment: {trl: environment_factory}
  episode.max_turns:
    verl: rollout.multi_turn.max_assistant_turns
    nemo: grpo.max_rollout_turns
    trl: max_tool_calling_iterations

Sampling:
  rollout.max_new_tokens:
    verl: data.max_response_length
    nemo: policy.generation.max_new_tokens
    trl: max_completion_length
    same: verl trl
    also: response_length max_tokens
  rollout.temperature: {verl: rollout.temperature, nemo: policy.generation.temperature, trl: temperature, same: verl trl}
  rollout.top_p: {verl: rollout.top_p, nemo: policy.generation.top_p, trl: top_p, same: verl trl}
  rollout.top_k: {verl: rollout.top_k, nemo: policy.generation.top_k, trl: top_k}
  rollout.min_p: {trl: min_p, same: trl}
  rollout.stop: {nemo: policy.generation.stop_strings}
  rollout.ignore_eos: {verl: rollout.ignore_eos, same: verl}
  rollout.max_staleness: {nemo: grpo.async_grpo, also: staleness_threshold max_trajectory_age_steps}

Algorithm and optimizer:
  grpo.samples_per_prompt:
    verl: rollout.n
    nemo: grpo.num_generations_per_prompt
    trl: num_generations
    same: verl trl
    also: group_size
  grpo.mini_batch_prompts:
    verl: actor.ppo_mini_batch_size
    nemo: policy.train_global_batch_size
    trl: gradient_accumulation_steps
    also: mini_batch_size
  grpo.update_epochs: {verl: actor.ppo_epochs, trl: num_iterations, same: verl trl, also: ppo.epochs}
  grpo.kl_coef:
    verl: actor.kl_loss_coef actor.use_kl_loss algorithm.kl_ctrl.kl_coef
    nemo: loss_fn.reference_policy_kl_penalty
    trl: beta
    same: trl
  grpo.clip_low: {verl: actor.clip_ratio_low actor.clip_ratio, nemo: loss_fn.ratio_clip_min, trl: epsilon, same: trl}
  grpo.clip_high: {verl: actor.clip_ratio_high, nemo: loss_fn.ratio_clip_max, trl: epsilon_high, same: verl}
  grpo.dual_clip: {verl: actor.clip_ratio_c, nemo: loss_fn.ratio_clip_c, trl: delta, same: verl trl}
  grpo.loss: {verl: actor.loss_agg_mode, nemo: loss_fn.token_level_loss, trl: loss_type}
  grpo.advantage:
    verl: algorithm.adv_estimator algorithm.norm_adv_by_std_in_grpo
    nemo: grpo.normalize_rewards grpo.use_leave_one_out_baseline
    trl: scale_rewards
  grpo.objective:
    verl: actor.policy_loss.loss_mode
    nemo: loss_fn.sequence_level_importance_ratios
    trl: importance_sampling_level
  grpo.mask_truncated: {nemo: grpo.overlong_filtering, trl: mask_truncated_completions, same: trl}
  grpo.entropy_coef: {verl: actor.entropy_coeff, trl: entropy_coef, same: verl trl}
  grpo.importance_cap:
    verl: algorithm.rollout_correction.rollout_is_threshold algorithm.rollout_correction.rollout_is
    nemo: loss_fn.use_importance_sampling_correction
    trl: vllm_importance_sampling_clip_max vllm_importance_sampling_mode vllm_importance_sampling_correction
    also: vllm_importance_sampling_cap truncated_importance_sampling_ratio
  grpo.drop_equal_groups: {verl: algorithm.filter_groups, nemo: grpo.use_dynamic_sampling}
  grpo.overlong_buffer: {verl: reward.reward_kwargs.overlong_buffer_cfg reward_model.reward_kwargs.overlong_buffer_cfg}
  ppo.gamma: {verl: algorithm.gamma}
  ppo.lam: {verl: algorithm.lam, also: lambda gae_lambda}
  ppo.kl_in_reward: {verl: algorithm.use_kl_in_reward}
  ppo.value_clip: {verl: critic.cliprange_value}
  optimizer.lr: {verl: actor.optim.lr, nemo: policy.optimizer.kwargs.lr, trl: learning_rate, same: verl trl}
  optimizer.schedule:
    verl: actor.optim.lr_scheduler_type actor.optim.warmup_style
    nemo: policy.scheduler
    trl: lr_scheduler_type
  optimizer.warmup_steps: {verl: actor.optim.lr_warmup_steps actor.optim.lr_warmup_steps_ratio, trl: warmup_steps warmup_ratio}
  optimizer.min_lr_ratio: {verl: actor.optim.min_lr_ratio, same: verl}
  optimizer.weight_decay: {verl: actor.optim.weight_decay, nemo: policy.optimizer.kwargs.weight_decay, trl: weight_decay, same: verl trl}
  optimizer.betas: {verl: actor.optim.betas, nemo: policy.optimizer.kwargs.betas, trl: adam_beta1 adam_beta2, same: verl}
  optimizer.eps: {nemo: policy.optimizer.kwargs.eps, trl: adam_epsilon, same: trl, also: optimizer.epsilon}
  optimizer.grad_clip: {verl: actor.optim.clip_grad, nemo: policy.max_grad_norm, trl: max_grad_norm, same: verl trl}
  critic.model: {verl: critic.model.path, also: value_model}
  critic.lr: {verl: critic.optim.lr, also: critic.optimizer.lr critic.learning_rate critic_learning_rate}

Parallelism and memory:
  resources.nodes: {verl: trainer.nnodes, nemo: cluster.num_nodes, trl: num_machines, same: verl}
  resources.slots_per_node: {verl: trainer.n_gpus_per_node, nemo: cluster.gpus_per_node, trl: num_processes, same: verl}
  precision: {nemo: policy.precision, trl: bf16, also: dtype torch_dtype}
  placement: {nemo: policy.generation.colocated, trl: vllm_mode use_vllm}
  policy.micro_batch_tokens:
    verl: actor.ppo_max_token_len_per_gpu actor.use_dynamic_bsz
    nemo: policy.sequence_packing.train_mb_tokens
    trl: per_device_train_batch_size
    also: ppo_micro_batch_size_per_gpu train_micro_batch_size
  policy.activation_checkpointing: {verl: model.enable_gradient_checkpointing, trl: gradient_checkpointing, same: verl trl}
  policy.routing_replay: {verl: rollout.enable_rollout_routing_replay, same: verl, also: router_replay}
  policy.offload:
    verl: actor.fsdp_config.param_offload actor.fsdp_config.optimizer_offload actor.megatron.param_offload
    nemo: policy.dtensor_cfg.cpu_offload
  reference.offload: {verl: ref.fsdp_config.param_offload ref.megatron.param_offload, also: reference.cpu_offload}
  policy.freeze_vision: {verl: actor.freeze_vision_tower, same: verl}
  policy.lora: {nemo: policy.dtensor_cfg.lora_cfg, trl: use_peft, also: peft_config}
  policy.lora.rank: {verl: model.lora_rank model.lora.rank, trl: lora_r, also: lora.r lora.dim}
  policy.lora.alpha: {verl: model.lora_alpha model.lora.alpha, trl: lora_alpha}
  policy.lora.targets: {verl: model.target_modules, trl: lora_target_modules}
  policy.lora.adapter: {verl: model.lora_adapter_path}
  policy.parallel.zero: {verl: actor.strategy, trl: deepspeed fsdp}
  policy.parallel.tp: {verl: actor.megatron.tensor_model_parallel_size, nemo: policy.dtensor_cfg.tensor_parallel_size, same: verl}
  policy.parallel.pp: {verl: actor.megatron.pipeline_model_parallel_size, same: verl}
  policy.parallel.ep: {verl: actor.megatron.expert_model_parallel_size, same: verl}
  policy.parallel.cp: {verl: actor.ulysses_sequence_parallel_size actor.megatron.context_parallel_size, same: verl}
  policy.parallel.sp: {nemo: policy.dtensor_cfg.sequence_parallel}
  rollout.parallel.tp:
    verl: rollout.tensor_model_parallel_size
    nemo: policy.generation.vllm_cfg.tensor_parallel_size
    trl: vllm_tensor_parallel_size
    same: verl trl
    also: rollout.tensor_parallel_size
  rollout.memory_fraction: {also: gpu_memory_utilization vllm_gpu_memory_utilization}

Validation, checkpoints and logging:
  validation.every: {verl: trainer.test_freq, nemo: grpo.val_period, trl: eval_steps eval_strategy}
  validation.before_training: {verl: trainer.val_before_train, nemo: grpo.val_at_start, trl: eval_on_start, same: verl}
  validation.samples: {verl: rollout.val_kwargs.n, trl: num_generations_eval, same: verl}
  validation.temperature: {verl: rollout.val_kwargs.temperature rollout.val_kwargs.do_sample}
  validation.top_p: {verl: rollout.val_kwargs.top_p, same: verl}
  checkpoint.every: {verl: trainer.save_freq, nemo: checkpointing.save_period, trl: save_steps save_strategy, also: checkpoint.steps}
  checkpoint.keep: {verl: trainer.max_actor_ckpt_to_keep, trl: save_total_limit}
  checkpoint.keep_best: {nemo: checkpointing.keep_top_k, trl: load_best_model_at_end}
  time_limit: {nemo: checkpointing.checkpoint_must_save_by}
  log.samples: {verl: trainer.rollout_data_dir, trl: log_completions, same: trl}
  log.wandb: {verl: trainer.logger trainer.project_name, nemo: logger.wandb_enabled, trl: report_to}
  --out: {verl: trainer.default_local_dir, nemo: checkpointing.checkpoint_dir, trl: output_dir}
  --resume: {verl: trainer.resume_mode trainer.resume_from_path, trl: resume_from_checkpoint}
