#include "batch/batch_plan.h"

#include <algorithm>
#include <array>
#include <numeric>

#include "absl/strings/str_cat.h"
#include "batch/batch_axes.h"
#include "batch/batch_images.h"

namespace rankherd {
namespace {

bool SharePrompt(const SampleView& a, const SampleView& b) {
  return a.prompt.data() == b.prompt.data() && a.prompt.size() == b.prompt.size() &&
         a.images.data() == b.images.data() && a.images.size() == b.images.size();
}

// Returns the response tokens that the model reads. The last token is only a target.
std::span<const int32_t> ResponseInputs(const SampleView& sample) {
  return sample.response.first(sample.response.size() - 1);
}

// Returns each sample's rank. Ranks get consecutive ranges of about equal token cost, so that few
// groups of samples are split across ranks. The samples of a prompt share the cost of its tokens.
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

// BatchSplitter decides where one micro-batch ends and the next begins under a token budget.
class BatchSplitter {
 public:
  struct Place {
    bool opens_batch;
    bool needs_prompt;
  };

  explicit BatchSplitter(int64_t token_budget) : token_budget_(token_budget) {}

  Place Add(const SampleView& sample) {
    const int64_t inputs = std::ssize(ResponseInputs(sample));
    const bool has_prompt = previous_ != nullptr && SharePrompt(*previous_, sample);
    const int64_t grown = tokens_ + inputs + (has_prompt ? 0 : std::ssize(sample.prompt));
    const bool opens_batch = previous_ == nullptr || grown > token_budget_;
    tokens_ = opens_batch ? inputs + std::ssize(sample.prompt) : grown;
    previous_ = &sample;
    return {opens_batch, opens_batch || !has_prompt};
  }

 private:
  const int64_t token_budget_;
  const SampleView* previous_ = nullptr;
  int64_t tokens_ = 0;
};

using ImageNumbers = std::map<const PromptImage*, int>;

class Packer {
 public:
  Packer(RankPlan& plan, ImageNumbers& numbers, int64_t token_budget)
      : plan_(plan), numbers_(numbers), splitter_(token_budget) {}

  void Add(const SampleView& sample) {
    const auto [opens_batch, needs_prompt] = splitter_.Add(sample);
    wire::MicroBatch& batch =
        opens_batch ? plan_.micro_batches.emplace_back() : plan_.micro_batches.back();
    if (needs_prompt) {
      for (const PromptImage& image : sample.images) {
        const int number = numbers_.try_emplace(&image, numbers_.size()).first->second;
        plan_.pixels[number] = image.pixels;
        AddImage(image, number, batch.tokens_size(), *batch.mutable_images());
      }
      prompt_segment_ = AddSegment(batch, sample.prompt);
      prompt_end_ = batch.tokens_size();
    }

    const std::span<const int32_t> inputs = ResponseInputs(sample);
    const int start = batch.tokens_size();
    if (!inputs.empty()) AddSegment(batch, inputs, prompt_segment_);
    for (int i = 0; i < std::ssize(sample.response); ++i) {
      batch.add_target_positions(i == 0 ? prompt_end_ - 1 : start + i - 1);
      batch.add_target_tokens(sample.response[i]);
      batch.add_target_weights(sample.weight);
      batch.add_advantages(sample.advantage);
      batch.add_target_responses(batch.responses());
    }
    batch.set_responses(batch.responses() + 1);
    batch.mutable_old_logprobs()->Add(sample.old_logprobs.begin(), sample.old_logprobs.end());
    batch.mutable_ref_logprobs()->Add(sample.ref_logprobs.begin(), sample.ref_logprobs.end());
    batch.mutable_rollout_logprobs()->Add(sample.rollout_logprobs.begin(),
                                          sample.rollout_logprobs.end());
  }

 private:
  RankPlan& plan_;
  ImageNumbers& numbers_;
  BatchSplitter splitter_;
  int prompt_segment_ = 0;
  int prompt_end_ = 0;
};

// Returns a dummy micro-batch with a loss weight of 0. A rank that is short of micro-batches runs
// it, so that all ranks make the same collective calls.
wire::MicroBatch FillerMicroBatch() {
  static constexpr std::array<int32_t, 1> kToken = {0};
  RankPlan plan;
  ImageNumbers none;
  Packer(plan, none, 1).Add({.prompt = kToken, .response = kToken});
  return plan.micro_batches.front();
}

// Returns the number of micro-batches that a Packer would make of `samples`.
size_t CountBatches(std::span<const SampleView> samples, int64_t token_budget) {
  BatchSplitter splitter(token_budget);
  return std::ranges::count_if(
      samples, [&](const SampleView& sample) { return splitter.Add(sample).opens_batch; });
}

// Returns the smallest token budget with which `samples` fit in `count` micro-batches. Ranks that
// share weights or reduce gradients run their micro-batches in lockstep, so each rank should spread
// its samples evenly over the common count.
int64_t LeastBudget(std::span<const SampleView> samples, size_t count, int64_t token_budget) {
  int64_t too_small = 0;
  while (token_budget - too_small > 1) {
    const int64_t middle = std::midpoint(too_small, token_budget);
    (CountBatches(samples, middle) <= count ? token_budget : too_small) = middle;
  }
  return token_budget;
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
                                  int64_t token_budget, int wanted_count) {
  std::vector<RankPlan> plans(ranks);
  const std::vector<int> assignment = AssignRanks(samples, ranks);
  for (int i = 0; i < std::ssize(samples); ++i) plans[assignment[i]].samples.push_back(i);

  // A rank's samples are consecutive.
  const auto samples_of = [&](const RankPlan& plan) {
    return samples.subspan(plan.samples.empty() ? 0 : plan.samples.front(), plan.samples.size());
  };
  size_t count = wanted_count;
  for (const RankPlan& plan : plans)
    count = std::max(count, CountBatches(samples_of(plan), token_budget));
  size_t most = 1;
  ImageNumbers numbers;
  for (RankPlan& plan : plans) {
    Packer packer(plan, numbers, LeastBudget(samples_of(plan), count, token_budget));
    for (const SampleView& sample : samples_of(plan)) packer.Add(sample);
    std::ranges::for_each(plan.micro_batches, AssignMropePositions);
    most = std::max(most, plan.micro_batches.size());
  }
  for (RankPlan& plan : plans) plan.micro_batches.resize(most, FillerMicroBatch());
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

absl::Status CheckMicroBatch(const wire::MicroBatch& batch, int64_t vocab_size, int coordinates) {
  if (absl::Status status = CheckAxes(batch); !status.ok()) return status;
  const auto all_below = [](const auto& values, int64_t end) {
    return std::ranges::all_of(values, [&](int32_t value) { return value >= 0 && value < end; });
  };
  if (!all_below(batch.tokens(), vocab_size) || !all_below(batch.target_tokens(), vocab_size)) {
    return absl::OutOfRangeError("a micro-batch has a token outside the model's vocabulary");
  }
  if (batch.coordinates() != 1 && batch.coordinates() != coordinates) {
    return absl::OutOfRangeError(absl::StrCat("a micro-batch's positions have ",
                                              batch.coordinates(), " coordinates, and the model's ",
                                              coordinates));
  }
  int64_t tokens = 0;
  bool well_formed = all_below(batch.target_positions(), batch.tokens_size()) &&
                     all_below(batch.target_responses(), batch.responses());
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
  return CheckImagePlaces(batch.images(), tokens);
}

}  // namespace rankherd
