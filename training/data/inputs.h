// JobInputs finds and checks a job's model files and prompts before any model worker starts.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/clock.h"
#include "job/roles.h"
#include "rankherd/training.h"
#include "rankherd/wire/model.pb.h"
#include "rankherd/wire/reward.pb.h"
#include "runtime/python_process.h"

namespace rankherd {

using Split = Dataset::Split;

class JobInputs {
 public:
  struct Options {
    // If this is false, the weights of a Hugging Face hub model are neither downloaded nor checked.
    bool fetch_weights = false;
    wire::RewardNeeds needs = {};
    // The schemas of the episodes' tools as JSON, which lengthen each prompt, or "" for none.
    std::string tools_json = {};
    // The folder with the copies of the job's files (see pinned_files.h). This is empty if the job
    // has not started.
    std::string copies = {};
    // The date and time that the chat template sees as the current time.
    std::string date = DateForTemplates(absl::Now());
    // This maps each role to the folder on this node that holds its model from the hub, or to "".
    std::map<std::string, std::string> downloaded = {};
  };

  static std::string DateForTemplates(absl::Time time);

  // Returns INVALID_ARGUMENT unless the data files, the chat template, the Python files and the
  // Python interpreter are all on this machine.
  static absl::Status CheckPaths(const v1::JobSpec& job, const std::string& copies);
  // Loads the model's config, its tokenizer and any data. Any mistake in these inputs is reported
  // as INVALID_ARGUMENT.
  static absl::StatusOr<JobInputs> Load(const v1::JobSpec& job, const Options& options,
                                        PythonProcess::OnProgress on_progress);
  // These two do the same in two steps. The helper starts up while the caller does other work.
  static absl::StatusOr<PythonProcess> StartHelper(const std::string& copies,
                                                   PythonProcess::OnProgress on_progress);
  static absl::StatusOr<JobInputs> LoadWith(PythonProcess helper, const v1::JobSpec& job,
                                            const Options& options);
  // Loads only the models' configs, and checks the layouts. The job's other inputs need not exist.
  static absl::StatusOr<RoleConfigs> LoadConfigs(const v1::JobSpec& job);

  // Returns where the job's `model` is, or the model of a role that has its own.
  const wire::ModelSource& model(const std::string& role = "policy") const {
    return models_.at(role);
  }
  const RoleConfigs& configs() const { return configs_; }
  const std::vector<int32_t>& stop_tokens() const { return stop_tokens_; }
  // The policy's config includes the job's adapters, and says which weights are frozen.
  const ModelConfig& config() const { return configs_.at("policy"); }
  // Returns the number of prompts in `split`, not counting those that were dropped as too long.
  int prompt_count(Split split = Split::kTrain) const {
    return split == Split::kTrain ? train_count_ : validation_count_;
  }
  // Returns a checksum of the training data that leaves out the bytes of images. It is computed
  // only for a model with a vision tower.
  uint32_t text_checksum() const { return text_checksum_; }
  // Returns the text of the chat template if data.chat_template names a file.
  const std::optional<std::string>& own_template() const { return own_template_; }
  // Returns the path from which to read a data file or the chat template: the job's copy if there
  // is one, and otherwise `path` itself.
  std::string Pinned(const std::string& path) const;
  // Returns what the conversation host needs to turn messages into this model's tokens.
  nlohmann::json ChatSettings(const v1::JobSpec& job) const;
  // Returns warnings for the user, such as how many rows were dropped.
  const std::vector<std::string>& notices() const { return notices_; }

  // Returns the tokenized prompts at `indices`, each of which must be below prompt_count(split).
  absl::StatusOr<std::vector<Prompt>> Prompts(Split split, const std::vector<int>& indices);

  // Decodes each sequence of tokens to text, leaving out special tokens.
  absl::StatusOr<std::vector<std::string>> Decode(
      const std::vector<std::span<const int32_t>>& sequences);
  // Returns the tokens of each text, to which no special tokens are added.
  absl::StatusOr<std::vector<std::vector<int32_t>>> Encode(const std::vector<std::string>& texts);
  // Returns the tokens that the reward model `role` reads for each response of `group`.
  absl::StatusOr<std::vector<std::vector<int32_t>>> EncodeForScoring(
      const std::string& role, const wire::ScoreRequest::PromptGroup& group);
  // Returns the bytes that each token of the tokenizer adds to a text.
  absl::StatusOr<std::vector<std::string>> TokenTexts();

 private:
  explicit JobInputs(std::optional<PythonProcess> helper) : helper_(std::move(helper)) {}

  absl::Status Fetch(const std::string& role, const std::string& model, bool weights);
  absl::Status ReadConfigs(const v1::JobSpec& job);
  // Checks that a role with a model of its own can read what the policy writes.
  absl::Status PrepareReader(const v1::JobSpec& job, const RoleSpec& role, const Options& options);
  absl::Status LoadData(const v1::JobSpec& job, const Options& options);
  // Returns the job's `data` section as the Python processes read it.
  nlohmann::json DataSection(const v1::JobSpec& job) const;
  // Loads the prompts of `split` into the Python helper, and returns how many are usable.
  absl::StatusOr<int> LoadPrompts(Split split, const v1::JobSpec& job, const Options& options);
  // Replaces the paths of the job's copies in `text` with the original paths, which are the ones
  // that the user knows.
  std::string WithOriginalPaths(std::string_view text) const;
  absl::StatusOr<nlohmann::json> Ask(std::string_view operation, nlohmann::json arguments);

  // If this is absent, a helper is started when one is first needed.
  std::optional<PythonProcess> helper_;
  std::string copies_;
  std::string date_;
  std::map<std::string, std::string> downloaded_;
  std::optional<std::string> own_template_;
  std::map<std::string, wire::ModelSource> models_;
  std::vector<int32_t> stop_tokens_;
  RoleConfigs configs_;
  // The most prompts to request in one call, so that their images fit in the Python helper's reply.
  size_t prompts_per_call_ = SIZE_MAX;
  uint32_t text_checksum_ = 0;
  int train_count_ = 0;
  int validation_count_ = 0;
  std::vector<std::string> notices_;
};

}  // namespace rankherd
