#include "worker/rollout/token_reports.h"

#include <algorithm>

namespace rankherd {

void TokenReports::AddPrompt(const ModelRunner::Span& span, size_t index,
                             wire::Completion& completion) {
  const wire::Sampling& sampling = span.prompt->sampling();
  if (!sampling.scores_prompt()) return;
  const int64_t end = std::min<int64_t>(span.first + span.count, span.prompt->tokens_size() - 1);
  for (int64_t token = std::max<int64_t>(span.first, completion.prompt_reports_size()); token < end;
       ++token) {
    Add({{index, token - span.first}, span.TokenAt(token + 1)}, sampling,
        completion.mutable_prompt_reports());
  }
}

void TokenReports::AddDraw(const ModelRunner::Draw& draw, int64_t index,
                           const wire::Sampling& sampling, wire::Completion& completion) {
  if (sampling.has_top_logprobs())
    Add({draw.place, ~index}, sampling, completion.mutable_reports());
}

void TokenReports::Add(ModelRunner::Probe probe, const wire::Sampling& sampling,
                       google::protobuf::RepeatedPtrField<wire::TokenReport>* reports) {
  const int64_t top = std::clamp<int64_t>(sampling.top_logprobs(), 0, vocab_size_);
  top_ = std::max(top_, top);
  probes_.push_back(probe);
  recipients_.push_back({reports, top});
}

void TokenReports::Store(const at::Tensor& probed) const {
  const auto rows = probed.accessor<double, 2>();
  for (int64_t row = 0; row < std::ssize(recipients_); ++row) {
    wire::TokenReport& report = *recipients_[row].reports->Add();
    report.set_logprob(static_cast<float>(rows[row][0]));
    for (int64_t i = 0; i < recipients_[row].top; ++i) {
      report.add_top_tokens(static_cast<int32_t>(rows[row][1 + i]));
      report.add_top_logprobs(static_cast<float>(rows[row][1 + top_ + i]));
    }
  }
}

}  // namespace rankherd
