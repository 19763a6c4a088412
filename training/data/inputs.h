// A job's model files and prompts: found and checked before any model worker starts.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/clock.h"
#include "models/model_config.h"
#include "rankherd/training.h"
#include "rankherd/wire/model.pb.h"
#include "rankherd/wire/reward.pb.h"
#include "runtime/python_process.h"

namespace rankherd {

using Split = Dataset::Split;

class JobInputs {
 public:
  struct Options {
    // Without it, a hub model's weights are neither downloaded nor checked.
    bool fetch_weights = false;
    wire::RewardNeeds needs = {};
    // The folder of the job's pinned files, if it has started.
    std::string copies = {};
    // What a chat template takes for now.
    std::string date = DateForTemplates(absl::Now());
  };

  static std::string DateForTemplates(absl::Time time);

  // Whether the data, the template, the rewards' files and their interpreter are on this machine.
  static absl::Status CheckPaths(const v1::JobSpec& job, const std::string& copies);
  // Whatever is wrong with the inputs is INVALID_ARGUMENT.
  static absl::StatusOr<JobInputs> Load(const v1::JobSpec& job, const Options& options,
                                        PythonProcess::OnProgress on_progress);
  // The model's config alone, for which no other input has to exist.
  static absl::StatusOr<ModelConfig> LoadConfig(const v1::JobSpec& job);

  const wire::ModelSource& model() const { return model_; }
  const std::vector<int32_t>& stop_tokens() const { return stop_tokens_; }
  const ModelConfig& config() const { return config_; }
  // Of those that were not dropped.
  int prompt_count(Split split = Split::kTrain) const {
    return split == Split::kTrain ? train_count_ : validation_count_;
  }
  // Of the training data without its images' bytes, for a model with a tower.
  uint32_t text_checksum() const { return text_checksum_; }
  // The text of data.chat_template, if that is a file.
  const std::optional<std::string>& own_template() const { return own_template_; }
  // Returns where a data file or the template is read.
  std::string Pinned(const std::string& path) const;
  // What the user should know, such as how many rows were dropped.
  const std::vector<std::string>& notices() const { return notices_; }

  // `indices` are below prompt_count().
  absl::StatusOr<std::vector<Prompt>> Prompts(Split split, const std::vector<int>& indices);

  // Leaves special tokens out.
  absl::StatusOr<std::vector<std::string>> Decode(
      const std::vector<std::span<const int32_t>>& sequences);

 private:
  explicit JobInputs(PythonProcess helper) : helper_(std::move(helper)) {}

  absl::Status Fetch(const std::string& model, bool weights);
  absl::Status LoadData(const v1::JobSpec& job, const Options& options);
  // Returns their count.
  absl::StatusOr<int> LoadPrompts(Split split, const v1::JobSpec& job, const Options& options);
  // The user knows the files by their own paths, and not by those of their copies.
  std::string WithOriginalPaths(std::string_view text) const;
  absl::StatusOr<nlohmann::json> Ask(std::string_view operation, nlohmann::json arguments);

  PythonProcess helper_;
  std::string copies_;
  std::optional<std::string> own_template_;
  wire::ModelSource model_;
  std::vector<int32_t> stop_tokens_;
  ModelConfig config_;
  // The most whose images fit in one answer of the helper.
  size_t prompts_at_once_ = SIZE_MAX;
  uint32_t text_checksum_ = 0;
  int train_count_ = 0;
  int validation_count_ = 0;
  std::vector<std::string> notices_;
};

}  // namespace rankherd
