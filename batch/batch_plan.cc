#include "batch/batch_plan.h"

#include <algorithm>
#include <numeric>

#include "absl/strings/str_cat.h"
#include "batch/batch_axes.h"
#include "batch/batch_images.h"

namespace rankherd {
namespace {

// A Trimmed is a sequence without the tokens after its last target.
struct Trimmed {
  bool SharesPrefixWith(const Trimmed& other) const {
    return sequence->prefix == other.sequence->prefix;
  }
  int64_t prefix_tokens() const { return std::ssize(sequence->prefix->tokens); }
  // Returns the tokens that the model reads. The last target is not among them.
  std::span<const int32_t> inputs() const { return std::span(sequence->tokens).first(length - 1); }

  const Sequence* sequence;
  int index;
  int length;
  // For the first of consecutive sequences that share a prefix, the tokens that all of them and the
  // prefix put into a micro-batch. It is 0 for the others.
  int64_t group_tokens = 0;
};

void MeasureGroups(std::span<Trimmed> sequences) {
  Trimmed* first = nullptr;
  for (Trimmed& next : sequences) {
    if (first == nullptr || !first->SharesPrefixWith(next))
      (first = &next)->group_tokens = next.prefix_tokens();
    first->group_tokens += std::ssize(next.inputs());
  }
}

// Returns the sequences that have a target.
std::vector<Trimmed> Trim(std::span<const Sequence> sequences) {
  std::vector<Trimmed> trimmed;
  for (int index = 0; index < std::ssize(sequences); ++index) {
    int length = static_cast<int>(sequences[index].tokens.size());
    while (length > 0 && !sequences[index].IsTarget(length - 1)) --length;
    if (length > 0) trimmed.push_back({&sequences[index], index, length});
  }
  return trimmed;
}

// Returns each rank's sequences. Ranks get consecutive ranges of about equal token cost, so that
// few groups are split across ranks. The sequences of a group share the cost of their prefix.
std::vector<std::vector<Trimmed>> AssignRanks(std::span<const Trimmed> all, int ranks) {
  std::vector<double> costs;
  for (size_t first = 0, end = 0; first < all.size(); first = end) {
    while (end < all.size() && all[first].SharesPrefixWith(all[end])) ++end;
    const double share =
        static_cast<double>(all[first].prefix_tokens()) / static_cast<double>(end - first);
    for (size_t i = first; i < end; ++i) costs.push_back(share + all[i].length);
  }
  const double total = std::accumulate(costs.begin(), costs.end(), 0.0);
  std::vector<std::vector<Trimmed>> by_rank(ranks);
  double before = 0;
  for (size_t i = 0; i < all.size(); before += costs[i++])
    by_rank[static_cast<int>((before + costs[i] / 2) / total * ranks)].push_back(all[i]);
  std::ranges::for_each(by_rank, MeasureGroups);
  return by_rank;
}

// BatchSplitter decides where one micro-batch ends and the next begins under a token budget.
class BatchSplitter {
 public:
  struct Place {
    bool opens_batch;
    bool needs_prefix;
  };

  explicit BatchSplitter(int64_t token_budget) : token_budget_(token_budget) {}

  Place Add(const Trimmed& next) {
    const int64_t inputs = std::ssize(next.inputs());
    const bool has_prefix = previous_ != nullptr && previous_->SharesPrefixWith(next);
    const int64_t grown = tokens_ + inputs + (has_prefix ? 0 : next.prefix_tokens());
    // Splitting a group computes its prefix twice. The rest of the micro-batch stays empty instead,
    // unless it is much larger than the prefix.
    const int64_t room = token_budget_ - tokens_;
    const bool keeps_group = next.group_tokens > room && room < 8 * next.prefix_tokens();
    const bool opens_batch = previous_ == nullptr || grown > token_budget_ || keeps_group;
    tokens_ = opens_batch ? inputs + next.prefix_tokens() : grown;
    previous_ = &next;
    return {opens_batch, opens_batch || !has_prefix};
  }

 private:
  const int64_t token_budget_;
  const Trimmed* previous_ = nullptr;
  int64_t tokens_ = 0;
};

using ImageNumbers = std::map<const PromptImage*, int>;

class Packer {
 public:
  Packer(RankPlan& plan, ImageNumbers& numbers, int64_t token_budget, const Replay& replay)
      : plan_(plan), numbers_(numbers), splitter_(token_budget), replay_(replay) {}

  void Add(const Trimmed& next) {
    const auto [opens_batch, needs_prefix] = splitter_.Add(next);
    wire::MicroBatch& batch =
        opens_batch ? plan_.micro_batches.emplace_back() : plan_.micro_batches.back();
    const Sequence& sequence = *next.sequence;
    if (needs_prefix) AddPrefix(sequence.prefix, batch);

    const int start = batch.tokens_size();
    if (!next.inputs().empty()) AddSegment(batch, next.inputs(), prefix_segment_);
    if (!replay_.sequences.empty()) {
      const int64_t first = needs_prefix ? 0 : next.prefix_tokens();
      replay_.sequences[next.index].AppendTo(*batch.mutable_routing(), replay_.token_bytes, first,
                                             next.prefix_tokens() + next.length - 1 - first);
    }
    for (int i = 0; i < next.length; ++i) {
      if (!sequence.IsTarget(i)) continue;
      plan_.targets.push_back({next.index, i});
      batch.add_target_positions(i == 0 ? prefix_end_ - 1 : start + i - 1);
      batch.add_target_tokens(sequence.tokens[i]);
      batch.add_target_responses(batch.responses());
      batch.add_target_weights(sequence.weights.empty() ? 0 : sequence.weights[i]);
      batch.add_advantages(sequence.advantages.empty() ? 0 : sequence.advantages[i]);
      if (!sequence.old_logprobs.empty()) batch.add_old_logprobs(sequence.old_logprobs[i]);
      if (!sequence.ref_logprobs.empty()) batch.add_ref_logprobs(sequence.ref_logprobs[i]);
      if (!sequence.rollout_logprobs.empty())
        batch.add_rollout_logprobs(sequence.rollout_logprobs[i]);
      if (!sequence.old_values.empty()) batch.add_old_values(sequence.old_values[i]);
      if (!sequence.returns.empty()) batch.add_returns(sequence.returns[i]);
    }
    batch.set_responses(batch.responses() + 1);
  }

 private:
  void AddPrefix(const SharedPrefix& prefix, wire::MicroBatch& batch) {
    for (const PromptImage& image : prefix->images) {
      const int number = numbers_.try_emplace(&image, numbers_.size()).first->second;
      plan_.pixels[number] = {prefix, &image.pixels};
      AddImage(image, number, batch.tokens_size(), *batch.mutable_images());
    }
    prefix_segment_ = AddSegment(batch, prefix->tokens);
    prefix_end_ = batch.tokens_size();
  }

  RankPlan& plan_;
  ImageNumbers& numbers_;
  BatchSplitter splitter_;
  const Replay replay_;
  int prefix_segment_ = 0;
  int prefix_end_ = 0;
};

// Returns a dummy micro-batch with a loss weight of 0. A rank that is short of micro-batches runs
// it, so that all ranks make the same collective calls.
wire::MicroBatch FillerMicroBatch() {
  const Sequence filler = {.prefix = std::make_shared<const Prefix>(Prefix{{0}}), .tokens = {0}};
  const Trimmed whole = {&filler, 0, 1};
  RankPlan plan;
  ImageNumbers none;
  Packer(plan, none, 1, {}).Add(whole);
  return plan.micro_batches.front();
}

// Returns the number of micro-batches that a Packer would make of `own`.
size_t CountBatches(std::span<const Trimmed> own, int64_t token_budget) {
  BatchSplitter splitter(token_budget);
  return std::ranges::count_if(own,
                               [&](const Trimmed& next) { return splitter.Add(next).opens_batch; });
}

// Returns the smallest token budget with which `own` fits in `count` micro-batches. Ranks that
// share weights or reduce gradients run their micro-batches in lockstep, so each rank should spread
// its sequences evenly over the common count.
int64_t LeastBudget(std::span<const Trimmed> own, size_t count, int64_t token_budget) {
  int64_t too_small = 0;
  while (token_budget - too_small > 1) {
    const int64_t middle = std::midpoint(too_small, token_budget);
    (CountBatches(own, middle) <= count ? token_budget : too_small) = middle;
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

std::vector<RankPlan> PlanBatches(std::span<const Sequence> sequences, int ranks,
                                  int64_t token_budget, int wanted_count, const Replay& replay) {
  const std::vector<std::vector<Trimmed>> by_rank = AssignRanks(Trim(sequences), ranks);
  size_t count = wanted_count;
  for (const std::vector<Trimmed>& own : by_rank)
    count = std::max(count, CountBatches(own, token_budget));

  std::vector<RankPlan> plans;
  size_t most = 1;
  ImageNumbers numbers;
  for (const std::vector<Trimmed>& own : by_rank) {
    RankPlan& plan = plans.emplace_back();
    Packer packer(plan, numbers, LeastBudget(own, count, token_budget), replay);
    for (const Trimmed& next : own) packer.Add(next);
    std::ranges::for_each(plan.micro_batches, AssignMropePositions);
    most = std::max(most, plan.micro_batches.size());
  }
  for (RankPlan& plan : plans) plan.micro_batches.resize(most, FillerMicroBatch());
  return plans;
}

int64_t TokensOfLargestGroup(std::span<const Sequence> sequences) {
  std::vector<Trimmed> trimmed = Trim(sequences);
  MeasureGroups(trimmed);
  return trimmed.empty() ? 0 : std::ranges::max(trimmed, {}, &Trimmed::group_tokens).group_tokens;
}

absl::Status UnpackTargets(const RankPlan& plan, std::span<const float> values,
                           std::vector<std::vector<float>>& by_sequence) {
  if (values.size() < plan.targets.size())
    return absl::DataLossError("a rank returned fewer values than it had targets");
  for (size_t i = 0; i < plan.targets.size(); ++i)
    by_sequence[plan.targets[i].sequence][plan.targets[i].token] = values[i];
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
