// TokenReports finds the log-probs that requests ask for with `top_logprobs`, for one pass.
#pragma once

#include <cstdint>
#include <vector>

#include "worker/rollout/runner.h"

namespace rankherd {

// The completions that are passed in must live until Store() has been called.
class TokenReports {
 public:
  explicit TokenReports(int64_t vocab_size) : vocab_size_(vocab_size) {}

  // Asks for a report on each prompt token that follows a token of `span`, which is the pass's span
  // number `index`. A token that has its report from before a preemption gets no other.
  void AddPrompt(const ModelRunner::Span& span, size_t index, wire::Completion& completion);
  // Asks for a report on the token of the pass's draw number `index`.
  void AddDraw(const ModelRunner::Draw& draw, int64_t index, const wire::Sampling& sampling,
               wire::Completion& completion);

  const std::vector<ModelRunner::Probe>& probes() const { return probes_; }
  int64_t top() const { return top_; }

  // Appends the reports to their completions. `probed` is the runner's result, on the host.
  void Store(const at::Tensor& probed) const;

 private:
  struct Recipient {
    google::protobuf::RepeatedPtrField<wire::TokenReport>* reports;
    int64_t top;
  };

  void Add(ModelRunner::Probe probe, const wire::Sampling& sampling,
           google::protobuf::RepeatedPtrField<wire::TokenReport>* reports);

  int64_t vocab_size_;
  int64_t top_ = 0;
  std::vector<ModelRunner::Probe> probes_;
  std::vector<Recipient> recipients_;
};

}  // namespace rankherd
