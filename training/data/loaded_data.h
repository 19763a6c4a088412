// LoadedData serves a job's prompts as a Dataset, and tracks how far training has got in them.
#pragma once

#include <deque>

#include "rankherd/training.h"
#include "training/data/inputs.h"
#include "training/data/prompt_order.h"

namespace rankherd {

class LoadedData final : public Dataset {
 public:
  LoadedData(JobInputs inputs, const v1::JobSpec& spec, const stored::DataPosition& position);

  JobInputs& inputs() { return inputs_; }
  stored::DataPosition position() const;

  int size(Split split) const override { return inputs_.prompt_count(split); }
  absl::StatusOr<std::vector<Prompt>> Read(Split split, int first, int count) override;
  absl::StatusOr<std::vector<Prompt>> Draw(int count) override;
  absl::StatusOr<std::vector<Prompt>> Peek(int count) override;
  absl::Status Skip(int count) override;
  absl::StatusOr<std::vector<Prompt>> Reserve(int count) override;
  absl::Status Consume(const Prompt& prompt) override;
  int64_t drawn() const override { return order_.drawn(); }
  absl::StatusOr<std::vector<std::string>> Decode(
      const std::vector<std::span<const int32_t>>& sequences) override {
    return inputs_.Decode(sequences);
  }
  absl::StatusOr<std::vector<std::vector<int32_t>>> Encode(
      const std::vector<std::string>& texts) override {
    return inputs_.Encode(texts);
  }
  const std::vector<int32_t>& stop_tokens() const override { return inputs_.stop_tokens(); }

 private:
  // A prompt's index counts only the usable rows, and so may differ from its row.
  struct Reserved {
    int index;
    int row;
  };

  absl::Status CheckRange(Split split, int first, int count) const;

  JobInputs inputs_;
  PromptOrder order_;
  std::deque<Reserved> reserved_;
};

}  // namespace rankherd
