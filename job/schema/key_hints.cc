#include "job/schema/key_hints.h"

#include <algorithm>
#include <array>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "common/text.h"
#include "job/schema/job_schema.h"

namespace rankherd {
namespace {

struct Synonyms {
  std::string_view ours;
  // The suffixes of the equivalent keys in other frameworks, separated by spaces.
  std::string_view theirs;
};

constexpr auto kSynonyms = std::to_array<Synonyms>({
    {"name", "experiment_name run_name"},
    {"model", "model.path model_name model_name_or_path model_path"},
    {"steps", "max_steps total_training_steps max_num_steps"},
    {"epochs", "num_train_epochs total_epochs max_num_epochs"},
    {"precision", "bf16 dtype torch_dtype"},
    {"resources.nodes", "nnodes num_nodes"},
    {"resources.slots_per_node", "n_gpus_per_node gpus_per_node"},
    {"data.train", "train_files train_dataset train_data_path dataset_name"},
    {"data.validation", "val_files eval_dataset val_data_path"},
    {"data.prompts_per_step",
     "train_batch_size num_prompts_per_step generation_batch_size batch_size"},
    {"data.prompt_key", "input_key"},
    {"data.answer_key", "output_key"},
    {"data.max_prompt_tokens", "max_prompt_length max_input_seq_length prompt_length"},
    {"data.overlong", "filter_overlong_prompts truncation"},
    {"data.shuffle", "shuffle_dataset"},
    {"data.chat_template_kwargs", "apply_chat_template_kwargs"},
    {"data.system_prompt", "system_prompt_file"},
    {"reward", "custom_reward_function reward_funcs reward_weights"},
    {"reward.0.workers", "num_workers"},
    {"episode.tools", "tool_config_path"},
    {"episode.environment", "environment_factory"},
    {"episode.max_turns", "max_assistant_turns max_rollout_turns max_tool_calling_iterations"},
    {"grpo.samples_per_prompt", "rollout.n num_generations num_generations_per_prompt group_size"},
    {"grpo.mini_batch_prompts", "ppo_mini_batch_size train_global_batch_size mini_batch_size"},
    {"grpo.update_epochs", "ppo_epochs ppo.epochs num_iterations"},
    {"grpo.kl_coef", "kl_loss_coef use_kl_loss beta reference_policy_kl_penalty"},
    {"grpo.advantage",
     "adv_estimator norm_adv_by_std_in_grpo scale_rewards normalize_rewards "
     "use_leave_one_out_baseline"},
    {"grpo.loss", "loss_agg_mode loss_type token_level_loss"},
    {"grpo.objective", "loss_mode importance_sampling_level sequence_level_importance_ratios"},
    {"grpo.clip_low", "clip_ratio clip_ratio_low epsilon ratio_clip_min"},
    {"grpo.clip_high", "clip_ratio_high epsilon_high ratio_clip_max"},
    {"grpo.dual_clip", "clip_ratio_c ratio_clip_c delta"},
    {"grpo.entropy_coef", "entropy_coeff"},
    {"grpo.importance_cap",
     "rollout_is_threshold vllm_importance_sampling_cap truncated_importance_sampling_ratio "
     "vllm_importance_sampling_clip_max use_importance_sampling_correction"},
    {"grpo.drop_equal_groups", "filter_groups use_dynamic_sampling"},
    {"grpo.mask_truncated", "mask_truncated_completions overlong_filtering"},
    {"validation.every", "test_freq eval_steps val_period"},
    {"validation.samples", "val_kwargs.n num_generations_eval"},
    {"optimizer.lr", "learning_rate lr"},
    {"optimizer.schedule", "lr_scheduler_type warmup_style scheduler"},
    {"optimizer.warmup_steps", "lr_warmup_steps lr_warmup_steps_ratio warmup_ratio"},
    {"optimizer.grad_clip", "max_grad_norm clip_grad"},
    {"optimizer.betas", "adam_beta1 adam_beta2"},
    {"optimizer.eps", "adam_epsilon epsilon"},
    {"policy.micro_batch_tokens",
     "ppo_max_token_len_per_gpu ppo_micro_batch_size_per_gpu per_device_train_batch_size "
     "gradient_accumulation_steps train_micro_batch_size train_mb_tokens"},
    {"policy.activation_checkpointing", "enable_gradient_checkpointing gradient_checkpointing"},
    {"policy.offload", "param_offload optimizer_offload cpu_offload"},
    {"critic.lr", "critic.optim.lr critic.optimizer.lr critic.learning_rate critic_learning_rate"},
    {"ppo.lam", "lambda gae_lambda"},
    {"ppo.value_clip", "cliprange_value"},
    {"ppo.kl_in_reward", "use_kl_in_reward"},
    {"critic.model", "value_model"},
    {"reward.0.model", "reward_model reward_model_path"},
    {"policy.lora", "peft_config lora_cfg use_peft"},
    {"policy.lora.rank", "lora_rank lora_r lora.r lora.dim"},
    {"policy.lora.alpha", "lora_alpha"},
    {"policy.lora.targets", "target_modules lora_target_modules"},
    {"policy.lora.adapter", "lora_adapter_path"},
    {"data.completion_key", "response_key"},
    {"policy.freeze_vision", "freeze_vision_tower"},
    {"policy.parallel.zero", "strategy deepspeed fsdp"},
    {"reference.offload", "param_offload cpu_offload"},
    {"rollout.parallel.tp",
     "rollout.tensor_model_parallel_size rollout.tensor_parallel_size "
     "vllm_tensor_parallel_size vllm_cfg.tensor_parallel_size"},
    {"policy.parallel.tp", "tensor_model_parallel_size tensor_parallel_size"},
    {"policy.parallel.pp", "pipeline_model_parallel_size"},
    {"policy.parallel.ep", "expert_model_parallel_size"},
    {"policy.parallel.cp", "context_parallel_size ulysses_sequence_parallel_size"},
    {"policy.parallel.sp", "sequence_parallel"},
    {"rollout.max_new_tokens",
     "max_response_length response_length max_completion_length max_tokens"},
    {"rollout.temperature", "temperature"},
    {"rollout.stop", "stop_strings"},
    {"rollout.max_staleness", "staleness_threshold max_trajectory_age_steps async_grpo"},
    {"rollout.memory_fraction", "gpu_memory_utilization vllm_gpu_memory_utilization"},
    {"placement", "vllm_mode colocated"},
    {"time_limit", "checkpoint_must_save_by"},
    {"checkpoint.every", "checkpoint.steps save_freq save_steps save_period"},
    {"checkpoint.keep", "max_actor_ckpt_to_keep save_total_limit keep_top_k"},
    {"log.samples", "log_completions rollout_data_dir"},
    {"log.wandb", "report_to logger project_name wandb_enabled"},
    {"--out", "output_dir default_local_dir checkpoint_dir"},
    {"--resume", "resume_mode resume_from_checkpoint resume_from_path"},
});

bool EndsWithKey(std::string_view path, std::string_view ending) {
  return path == ending || path.ends_with(absl::StrCat(".", ending));
}

void ListKeys(const google::protobuf::Descriptor& section, const std::string& prefix,
              std::vector<std::string>& keys) {
  for (const google::protobuf::FieldDescriptor* field : KeysOf(section)) {
    const std::string key = keys.emplace_back(absl::StrCat(prefix, field->name()));
    if (field->message_type() != nullptr && field->message_type()->file() == section.file())
      ListKeys(*field->message_type(), key + (field->is_repeated() ? ".0." : "."), keys);
  }
}

// Returns whether `key` may be suggested for the unknown key `path`. In the sections listed here, a
// word such as `epsilon` or `batch_size` has a local meaning, so keys elsewhere are not suggested.
bool MayLeadTo(std::string_view path, std::string_view key) {
  // The keys of reward models and critics repeat those of the policy, which are the likelier ones.
  for (const std::string_view section : {"reward.", "critic."}) {
    const bool is_repeated = absl::StrContains(key, ".parallel") || key.ends_with(".offload") ||
                             key.ends_with(".micro_batch_tokens");
    if (is_repeated && key.starts_with(section) && !path.starts_with(section)) return false;
  }
  if (path.starts_with("critic.") && key.starts_with("optimizer.")) return key != "optimizer.lr";
  for (const std::string_view section :
       {"optimizer.", "validation.", "checkpoint.", "reference.", "log."}) {
    if (path.starts_with(section)) return key.starts_with(section) || key.starts_with("--");
  }
  // A nested `name` is unlikely to mean the name of the job or of a gang.
  return !path.ends_with(".name");
}

std::optional<std::string> SameKeyElsewhere(const Setting& entry, const std::string& path,
                                            const std::vector<std::string>& keys) {
  for (const auto& [ours, theirs] : kSynonyms) {
    for (const std::string_view ending : absl::StrSplit(theirs, ' ')) {
      if (EndsWithKey(path, ending) && MayLeadTo(path, ours)) return std::string(ours);
    }
  }
  for (const Setting& child : entry.children) {
    if (child.key.empty()) continue;
    if (auto key = SameKeyElsewhere(child, absl::StrCat(path, ".", child.key), keys)) return key;
  }
  const auto found = std::ranges::find_if(keys, [&](const std::string& key) {
    return EndsWithKey(key, entry.key) && MayLeadTo(path, key);
  });
  return found == keys.end() ? std::nullopt : std::optional(*found);
}

}  // namespace

std::optional<std::string> KeyMeantBy(const Setting& entry, std::string_view parent) {
  std::vector<std::string> keys;
  ListKeys(*v1::JobSpec::descriptor(), "", keys);
  // `keys` lists only item 0 of each list, so the index in `parent` is replaced by 0.
  const std::string prefix = parent.empty() ? "" : absl::StrCat(parent, ".");
  const size_t index = prefix.find_first_of("0123456789");
  const std::string section = index == std::string::npos ? prefix : prefix.substr(0, index) + "0.";
  std::vector<std::string> siblings;
  std::optional<std::string> deeper;
  for (const std::string& key : keys) {
    if (!key.starts_with(section)) continue;
    const std::string name = key.substr(section.size());
    if (name.find('.') == std::string::npos) siblings.push_back(name);
    if (!deeper && EndsWithKey(name, entry.key)) deeper = prefix + name;
  }
  const auto misspelt = Nearest(absl::AsciiStrToLower(entry.key), siblings);
  // For a misspelt section, the spelling fix is preferred to hints about the keys inside it.
  if (misspelt && entry.kind == Setting::Kind::kMap) return prefix + *misspelt;
  if (deeper && !parent.empty()) return deeper;
  if (auto key = SameKeyElsewhere(entry, prefix + entry.key, keys)) return key;
  return misspelt ? std::optional(prefix + *misspelt) : std::nullopt;
}

}  // namespace rankherd
