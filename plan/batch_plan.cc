#include "plan/batch_plan.h"

#include <algorithm>
#include <array>
#include <numeric>

#include "absl/strings/str_cat.h"

namespace rankherd {
namespace {

bool SharePrompt(const SampleView& a, const SampleView& b) {
  return a.prompt.data() == b.prompt.data() && a.prompt.size() == b.prompt.size();
}

// The last token of a response is only ever a target.
std::span<const int32_t> ResponseInputs(const SampleView& sample) {
  return sample.response.first(sample.response.size() - 1);
}

// Consecutive runs of equal cost, which cut as few groups as possible. A prompt's cost is shared
// among its samples.
std::vector<int> AssignRanks(std::span<const SampleView> samples, int ranks) {
  std::vector<double> costs;
  for (size_t first = 0, end = 0; first < samples.size(); first = end) {
    while (end < samples.size() && SharePrompt(samples[first], samples[end])) ++end;
    const double share =
        static_cast<double>(samples[first].prompt.size()) / static_cast<double>(end - first);
    for (size_t i = first; i < end; ++i)
      costs.push_back(share + static_cast<double>(samples[i].response.size()));
  }
  const double total = std::accumulate(costs.begin(), costs.end(), 0.0);
  std::vector<int> assignment;
  double before = 0;
  for (const double cost : costs) {
    assignment.push_back(static_cast<int>((before + cost / 2) / total * ranks));
    before += cost;
  }
  return assignment;
}

class Packer {
 public:
  Packer(std::vector<wire::MicroBatch>& batches, int64_t token_budget)
      : batches_(batches), token_budget_(token_budget) {}

  void Add(const SampleView& sample) {
    const std::span<const int32_t> inputs = ResponseInputs(sample);
    bool has_prompt = previous_ != nullptr && SharePrompt(*previous_, sample);
    const int64_t growth = std::ssize(inputs) + (has_prompt ? 0 : std::ssize(sample.prompt));
    if (batches_.empty() || batches_.back().tokens_size() + growth > token_budget_) {
      batches_.emplace_back();
      has_prompt = false;
    }
    wire::MicroBatch& batch = batches_.back();
    if (!has_prompt) {
      prompt_segment_ = AddSegment(batch, sample.prompt);
      prompt_end_ = batch.tokens_size();
    }
    previous_ = &sample;

    const int start = batch.tokens_size();
    if (!inputs.empty()) AddSegment(batch, inputs, prompt_segment_);
    for (int i = 0; i < std::ssize(sample.response); ++i) {
      batch.add_target_positions(i == 0 ? prompt_end_ - 1 : start + i - 1);
      batch.add_target_tokens(sample.response[i]);
      batch.add_target_weights(sample.weight);
      batch.add_advantages(sample.advantage);
    }
    batch.mutable_old_logprobs()->Add(sample.old_logprobs.begin(), sample.old_logprobs.end());
    batch.mutable_ref_logprobs()->Add(sample.ref_logprobs.begin(), sample.ref_logprobs.end());
  }

 private:
  std::vector<wire::MicroBatch>& batches_;
  const int64_t token_budget_;
  const SampleView* previous_ = nullptr;
  int prompt_segment_ = 0;
  int prompt_end_ = 0;
};

// Keeps a rank in step with the others, and adds nothing to the loss.
wire::MicroBatch Filler() {
  static constexpr std::array<int32_t, 1> kToken = {0};
  std::vector<wire::MicroBatch> batches;
  Packer(batches, 1).Add({.prompt = kToken, .response = kToken});
  return batches.front();
}

absl::Status CheckAxes(const wire::MicroBatch& batch) {
  const auto size_of = [&](int axis) -> int64_t {
    switch (axis) {
      case wire::TOKEN:
        return batch.tokens_size();
      case wire::SEGMENT:
        return batch.segment_lengths_size();
      case wire::TARGET:
        return batch.target_tokens_size();
      default:
        return batch.coordinates();
    }
  };
  const google::protobuf::Descriptor& type = *wire::MicroBatch::descriptor();
  for (int i = 0; i < type.field_count(); ++i) {
    const google::protobuf::FieldDescriptor& field = *type.field(i);
    if (!field.is_repeated()) continue;
    const wire::Shape& shape = field.options().GetExtension(wire::shape);
    int64_t expected = 1;
    for (const int axis : shape.axes()) expected *= size_of(axis);
    const int actual = wire::MicroBatch::GetReflection()->FieldSize(batch, &field);
    if (actual != expected && !(actual == 0 && shape.may_be_absent())) {
      return absl::OutOfRangeError(absl::StrCat("a micro-batch has ", actual, " ", field.name(),
                                                " where its axes call for ", expected));
    }
  }
  return absl::OkStatus();
}

}  // namespace

int AddSegment(wire::MicroBatch& batch, std::span<const int32_t> tokens, int parent) {
  batch.set_coordinates(1);
  int position = parent < 0 ? 0 : batch.segment_lengths(parent);
  for (const int32_t token : tokens) {
    batch.add_tokens(token);
    batch.add_positions(position++);
  }
  batch.add_segment_lengths(static_cast<int>(tokens.size()));
  batch.add_segment_parents(parent);
  return batch.segment_lengths_size() - 1;
}

std::vector<RankPlan> PlanBatches(std::span<const SampleView> samples, int ranks,
                                  int64_t token_budget) {
  std::vector<RankPlan> plans(ranks);
  const std::vector<int> assignment = AssignRanks(samples, ranks);
  for (int i = 0; i < std::ssize(samples); ++i) plans[assignment[i]].samples.push_back(i);

  size_t count = 1;
  for (RankPlan& plan : plans) {
    Packer packer(plan.micro_batches, token_budget);
    for (const int sample : plan.samples) packer.Add(samples[sample]);
    count = std::max(count, plan.micro_batches.size());
  }
  for (RankPlan& plan : plans) plan.micro_batches.resize(count, Filler());
  return plans;
}

absl::Status UnpackTargets(const RankPlan& plan, std::span<const float> values,
                           std::span<const SampleView> samples,
                           std::vector<std::vector<float>>& by_sample) {
  for (const int sample : plan.samples) {
    const size_t length = samples[sample].response.size();
    if (values.size() < length)
      return absl::DataLossError("a rank returned fewer values than it had targets");
    by_sample[sample].assign(values.data(), values.data() + length);
    values = values.subspan(length);
  }
  return absl::OkStatus();
}

absl::Status CheckMicroBatch(const wire::MicroBatch& batch, int64_t vocab_size) {
  if (absl::Status status = CheckAxes(batch); !status.ok()) return status;
  const auto all_below = [](const auto& values, int64_t end) {
    return std::ranges::all_of(values, [&](int32_t value) { return value >= 0 && value < end; });
  };
  if (!all_below(batch.tokens(), vocab_size) || !all_below(batch.target_tokens(), vocab_size)) {
    return absl::OutOfRangeError("a micro-batch has a token outside the model's vocabulary");
  }
  int64_t tokens = 0;
  bool well_formed =
      batch.coordinates() == 1 && all_below(batch.target_positions(), batch.tokens_size());
  for (int i = 0; i < batch.segment_lengths_size(); ++i) {
    const int parent = batch.segment_parents(i);
    well_formed =
        well_formed && batch.segment_lengths(i) > 0 &&
        (parent == -1 || (parent >= 0 && parent < i && batch.segment_parents(parent) == -1));
    tokens += batch.segment_lengths(i);
  }
  if (!well_formed || tokens != batch.tokens_size() || batch.target_tokens().empty()) {
    return absl::OutOfRangeError("a micro-batch's segments or targets do not fit its tokens");
  }
  return absl::OkStatus();
}

}  // namespace rankherd
