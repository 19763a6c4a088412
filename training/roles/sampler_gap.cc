#include "training/roles/sampler_gap.h"

#include <algorithm>
#include <cmath>

#include "absl/hash/hash.h"
#include "absl/types/span.h"
#include "common/actor_names.h"
#include "common/status.h"

namespace rankherd {
namespace {

// A replica is suspect if three quarters of its responses have this many times the usual gap. The
// usual gap is the one that nine tenths of the other responses stay within.
constexpr double kSuspectRatio = 10;
constexpr double kUsualQuantile = 0.9;
constexpr double kSuspectQuantile = 0.25;
constexpr size_t kLeastResponses = 4;
// Rounding alone may give gaps up to these, whatever the other replicas have.
constexpr double kLeastSuspectGapInBf16 = 0.25;
constexpr double kLeastSuspectGapInFp32 = 0.01;

double QuantileOf(std::vector<double> values, double share) {
  const auto place =
      values.begin() + std::lround(share * static_cast<double>(std::ssize(values) - 1));
  std::ranges::nth_element(values, place);
  return *place;
}

}  // namespace

uint64_t SamplerGap::KeyOfPrompt(std::span<const int32_t> tokens,
                                 std::span<const PromptImage> images) {
  uint64_t key = KeyOfResponse(0, tokens);
  for (const PromptImage& image : images) key = absl::HashOf(key, image.rows, image.pixels);
  return key;
}

uint64_t SamplerGap::KeyOfResponse(uint64_t prompt, std::span<const int32_t> tokens) {
  return absl::HashOf(prompt, absl::MakeConstSpan(tokens.data(), tokens.size()));
}

std::vector<uint64_t> SamplerGap::KeysOf(std::span<const Sequence> sequences) {
  std::vector<uint64_t> keys;
  const Prefix* prefix = nullptr;
  uint64_t prompt = 0;
  for (const Sequence& sequence : sequences) {
    if (std::exchange(prefix, sequence.prefix.get()) != sequence.prefix.get())
      prompt = KeyOfPrompt(prefix->tokens, prefix->images);
    const bool is_whole = std::ranges::count(sequence.mask, false) == 0;
    keys.push_back(is_whole ? KeyOfResponse(prompt, sequence.tokens) : 0);
  }
  return keys;
}

SamplerGap::SamplerGap(Mesh policy, Mesh rollout, bool bf16)
    : policy_(std::move(policy)),
      rollout_(std::move(rollout)),
      least_suspect_gap_(bf16 ? kLeastSuspectGapInBf16 : kLeastSuspectGapInFp32) {}

void SamplerGap::AddSampled(uint64_t key, const Pass& pass, std::vector<float> logprobs) {
  const absl::MutexLock lock(mutex_);
  sampled_[key] = {pass, std::move(logprobs)};
}

void SamplerGap::AddTrained(uint64_t key, const Pass& pass, std::span<const float> logprobs) {
  const absl::MutexLock lock(mutex_);
  const auto found = sampled_.extract(key);
  if (found.empty()) return;
  const Sampled& sampled = found.mapped();
  if (sampled.pass.version != pass.version || sampled.pass.temperature != pass.temperature ||
      sampled.logprobs.size() != logprobs.size())
    return;
  double sum = 0;
  for (size_t i = 0; i < logprobs.size(); ++i) sum += std::abs(logprobs[i] - sampled.logprobs[i]);
  // A value that is not finite is reported as NON_FINITE elsewhere.
  if (std::isfinite(sum))
    gaps_.push_back(
        {sum / static_cast<double>(logprobs.size()), sampled.pass.replica, pass.replica});
}

void SamplerGap::BlameOutliers(const std::vector<Gap>& gaps, int Gap::* replica_of,
                               const Mesh& mesh, std::string_view role, v1::Error& error) const {
  std::map<int, std::vector<double>> by_replica;
  for (const Gap& gap : gaps) by_replica[gap.*replica_of].push_back(gap.size);
  for (const auto& [replica, own] : by_replica) {
    const double typical = QuantileOf(own, kSuspectQuantile);
    if (own.size() < kLeastResponses || typical <= least_suspect_gap_) continue;
    std::vector<double> others;
    for (const Gap& gap : gaps) {
      if (gap.*replica_of != replica) others.push_back(gap.size);
    }
    // A replica that has handled nearly all responses can be compared only with an earlier step.
    const std::optional<double> usual =
        others.size() >= kLeastResponses ? QuantileOf(others, kUsualQuantile) : earlier_gap_;
    if (!usual || typical <= kSuspectRatio * *usual) continue;
    AddEvidence(error, "gap", typical);
    AddEvidence(error, "usual_gap", *usual);
    for (int rank = 0; rank < mesh.ranks(); ++rank) {
      if (mesh.dp_index(rank) != replica) continue;
      v1::ActorRef& culprit = *error.add_culprits();
      culprit.set_role(role);
      culprit.set_rank(rank);
    }
  }
}

absl::Status SamplerGap::EndStep() {
  const absl::MutexLock lock(mutex_);
  sampled_.clear();
  const std::vector<Gap> gaps = std::exchange(gaps_, {});
  v1::Error error = Corruption("", "sampler gap", "");
  BlameOutliers(gaps, &Gap::sampler, rollout_, "rollout", error);
  const int samplers = error.culprits_size();
  BlameOutliers(gaps, &Gap::trainer, policy_, "policy", error);
  if (gaps.size() >= kLeastResponses) {
    std::vector<double> sizes(gaps.size());
    std::ranges::transform(gaps, sizes.begin(), &Gap::size);
    earlier_gap_ = QuantileOf(sizes, kUsualQuantile);
  }
  if (error.culprits().empty()) return absl::OkStatus();
  const bool is_tie = samplers > 0 && samplers < error.culprits_size();
  error.set_summary(absl::StrCat(
      ListActors({error.culprits().begin(), error.culprits().end()}),
      is_tie ? " gave the same responses different log-probs, and nothing shows which side is right"
             : absl::StrCat(" computed log-probs that are far from those of the ",
                            samplers > 0 ? "policy" : "rollout")));
  return ToStatus(error);
}

}  // namespace rankherd
