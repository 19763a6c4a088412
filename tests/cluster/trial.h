// A tiny model in some layout, on the first ranks of the job's wide gang. One exists at a time.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "tests/support/requests.h"
#include "tests/support/samples.h"
#include "training/roles/mesh_calls.h"

namespace rankherd {

// By Hugging Face's names.
using Tensors = std::map<std::string, std::vector<float>>;

// Of a model folder in fp32.
Tensors ReadTensors(const fs::path& folder);

// The largest error of any tensor relative to its own norm, and that tensor's name. A tensor counts
// as at least `floor` of the norm of all, for the sake of those that are nearly 0, like a key bias.
std::pair<double, std::string> WorstError(const Tensors& found, const Tensors& truth, double floor);

struct Layout {
  Mesh mesh = {};
  bool recompute = false;
  int64_t token_budget = 4096;
  bool bf16 = false;
  bool freeze_vision = false;
};

std::string Describe(const Layout& layout);

struct Findings {
  Tensors gradient;
  std::vector<float> logprobs;
  double policy_loss = 0;
  double entropy = 0;
};

class Trial {
 public:
  Trial(fs::path model, Layout layout);
  ~Trial();

  Findings Backward(const Samples& samples);
  // Accumulates the gradient of each of `parts` in a call of its own, and then scales the sum.
  Tensors Accumulate(const std::vector<std::vector<Sequence>>& parts, double scale);
  // With the same micro-batch for every rank.
  Findings Backward(const wire::MicroBatch& batch);
  // Returns the gradient's norm.
  double Update();
  // Gives one rank another learning rate, and returns what the ranks then find in their weights.
  wire::UpdateReply::Disagreement UpdateWronglyOn(int rank);
  fs::path ExportWeights();

  // From a reference of the same layout.
  std::vector<float> ReferenceLogProbs(const Samples& samples);

  // `mesh` has the policy's count of ranks.
  void StartRollout(const Mesh& mesh, int64_t bucket_bytes);
  // Syncs, and then runs the requests of each replica to their ends. The completions are in the
  // order of their requests' ids.
  std::vector<wire::Completion> Generate(const std::vector<Requests>& by_replica);

 private:
  Findings Collect(const std::vector<wire::BackwardReply>& replies);
  fs::path Export(bool gradient);
  wire::ModelSource Source() const;

  const fs::path model_;
  const Layout layout_;
  const TemporaryFolder folder_;
  Mesh rollout_;
  int64_t version_ = 0;
};

template <class Request>
std::vector<Request> Unshared(const std::vector<std::shared_ptr<const Request>>& shared) {
  std::vector<Request> copies;
  copies.reserve(shared.size());
  for (const auto& request : shared) copies.push_back(*request);
  return copies;
}

}  // namespace rankherd
