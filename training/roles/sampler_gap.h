// SamplerGap finds a rank that computes wrongly although its weights are right.
//
// The rollout and the policy both compute the log-probs of each sampled response, from the same
// weights. Rounding keeps the two a little apart on every rank alike. A faulty replica of either
// role shows as a large gap in nearly all of the responses that it has handled, and in few others.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <vector>

#include "absl/status/status.h"
#include "absl/synchronization/mutex.h"
#include "rankherd/sequence.h"
#include "rankherd/v1/error.pb.h"
#include "sharding/mesh.h"

namespace rankherd {

// This class is thread-safe.
class SamplerGap {
 public:
  // A Pass says where and how a response was computed. `replica` is a data-parallel index.
  struct Pass {
    int replica = 0;
    int64_t version = 0;
    double temperature = 1;
  };

  static uint64_t KeyOfPrompt(std::span<const int32_t> tokens, std::span<const PromptImage> images);
  static uint64_t KeyOfResponse(uint64_t prompt, std::span<const int32_t> tokens);
  // Returns the key of each sequence's response. It matches no sample if the sequence has a mask.
  static std::vector<uint64_t> KeysOf(std::span<const Sequence> sequences);

  SamplerGap(Mesh policy, Mesh rollout, bool bf16);

  void AddSampled(uint64_t key, const Pass& pass, std::vector<float> logprobs);
  // This does nothing unless the response was sampled with the same version and temperature.
  void AddTrained(uint64_t key, const Pass& pass, std::span<const float> logprobs);

  // Returns SILENT_CORRUPTION if the step's gaps single out some replicas.
  absl::Status EndStep();

 private:
  struct Sampled {
    Pass pass;
    std::vector<float> logprobs;
  };
  struct Gap {
    // The mean absolute difference between the log-probs of one response's tokens.
    double size;
    int sampler;
    int trainer;
  };

  // Adds the ranks of each suspect replica of `role` to the culprits of `error`.
  void BlameOutliers(const std::vector<Gap>& gaps, int Gap::* replica_of, const Mesh& mesh,
                     std::string_view role, v1::Error& error) const
      ABSL_SHARED_LOCKS_REQUIRED(mutex_);

  const Mesh policy_;
  const Mesh rollout_;
  const double least_suspect_gap_;
  absl::Mutex mutex_;
  std::map<uint64_t, Sampled> sampled_ ABSL_GUARDED_BY(mutex_);
  std::vector<Gap> gaps_ ABSL_GUARDED_BY(mutex_);
  // The usual gap of the latest step that had enough responses.
  std::optional<double> earlier_gap_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace rankherd
