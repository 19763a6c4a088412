#include "training/data/loaded_data.h"

#include <algorithm>
#include <numeric>

#include "common/text.h"

namespace rankherd {

LoadedData::LoadedData(JobInputs inputs, const v1::JobSpec& spec,
                       const stored::DataPosition& position)
    : inputs_(std::move(inputs)),
      order_(inputs_.prompt_count(), spec.seed(), spec.data().shuffle()) {
  order_.Seek(position);
}

absl::Status LoadedData::CheckRange(Split split, int first, int count) const {
  if (first >= 0 && count >= 0 && count <= size(split) - first) return absl::OkStatus();
  return absl::OutOfRangeError(absl::StrCat("it asked for ", Count(count, "prompt"),
                                            first != 0 ? absl::StrCat(" from index ", first) : "",
                                            ", and the data has ", size(split)));
}

absl::StatusOr<std::vector<Prompt>> LoadedData::Read(Split split, int first, int count) {
  RH_TRY(CheckRange(split, first, count));
  if (count == 0) return std::vector<Prompt>();
  std::vector<int> indices(count);
  std::iota(indices.begin(), indices.end(), first);
  return inputs_.Prompts(split, indices);
}

absl::StatusOr<std::vector<Prompt>> LoadedData::Draw(int count) {
  RH_TRY(CheckRange(Split::kTrain, 0, count));
  return inputs_.Prompts(Split::kTrain, order_.Next(count));
}

absl::StatusOr<std::vector<Prompt>> LoadedData::Peek(int count) {
  RH_TRY(CheckRange(Split::kTrain, 0, count));
  return inputs_.Prompts(Split::kTrain, order_.Peek(count));
}

absl::StatusOr<std::vector<Prompt>> LoadedData::Reserve(int count) {
  RH_TRY(CheckRange(Split::kTrain, 0, count));
  const std::vector<int> indices = order_.Next(count);
  RH_ASSIGN(std::vector<Prompt> prompts, inputs_.Prompts(Split::kTrain, indices));
  for (int i = 0; i < count; ++i) reserved_.push_back({indices[i], prompts[i].row});
  return prompts;
}

absl::Status LoadedData::Consume(const Prompt& prompt) {
  const auto found = std::ranges::find(reserved_, prompt.row, &Reserved::row);
  if (found == reserved_.end())
    return absl::FailedPreconditionError(absl::StrCat("row ", prompt.row, " is not reserved"));
  reserved_.erase(found);
  return absl::OkStatus();
}

stored::DataPosition LoadedData::position() const {
  std::vector<int> unfinished(reserved_.size());
  std::ranges::transform(reserved_, unfinished.begin(), &Reserved::index);
  return order_.Position(unfinished);
}

absl::Status LoadedData::Skip(int count) {
  RH_TRY(CheckRange(Split::kTrain, 0, count));
  order_.Next(count);
  return absl::OkStatus();
}

}  // namespace rankherd
