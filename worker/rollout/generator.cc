#include "worker/rollout/generator.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <span>

#include "batch/batch_images.h"
#include "batch/batch_plan.h"
#include "batch/decode_scheduler.h"
#include "batch/work_sizes.h"
#include "common/log.h"
#include "common/random.h"
#include "common/status.h"
#include "common/text.h"
#include "runtime/trace.h"
#include "worker/memory/device.h"
#include "worker/rollout/runner.h"
#include "worker/rollout/sampler.h"

namespace rankherd {
namespace {

DecodeScheduler SchedulerFor(const wire::GenerateRequest& request, int64_t cache_tokens,
                             int64_t page_tokens) {
  std::vector<int64_t> lengths(request.prompts_size());
  std::ranges::transform(request.prompts(), lengths.begin(),
                         &wire::GenerateRequest::Prompt::tokens_size);
  std::vector<int> prompts(request.sequences_size());
  std::ranges::transform(request.sequences(), prompts.begin(),
                         &wire::GenerateRequest::Sequence::prompt);
  return {lengths,
          prompts,
          {.pages = cache_tokens / page_tokens,
           .page_tokens = page_tokens,
           .rows = kMaxDecodeRows,
           .prefill_tokens = kPrefillTokens,
           .new_tokens = request.sampling().max_new_tokens()}};
}

// Generator serves one request. The scheduler decides what to prefill or decode, the runner
// computes the logits, and this class samples the tokens.
class Generator {
 public:
  Generator(const Weights& weights, const DeviceMesh& mesh, const wire::GenerateRequest& request,
            const GenerateOptions& options)
      : weights_(weights),
        mesh_(mesh),
        request_(request),
        options_(options),
        page_tokens_(options.page_tokens.value_or(PageTokens(mesh.device.is_cuda()))),
        scheduler_(SchedulerFor(request, options.cache_bytes / KvCache::BytesPerToken(weights),
                                page_tokens_)),
        runner_(weights, mesh, KvCache(weights, scheduler_.pages(), page_tokens_),
                request.sampling().temperature(), options.graphs) {
    for (int sequence = 0; sequence < request.sequences_size(); ++sequence)
      reply_.add_completions()->set_sequence(sequence);
  }

  absl::StatusOr<wire::GenerateReply> Run() && {
    while (!scheduler_.done()) {
      const DecodeScheduler::Prefill prefill = scheduler_.Admit();
      RH_TRY(prefill.prompts.empty() ? Decode(scheduler_.Advance()) : Prefill(prefill));
    }
    runner_.Finish();
    if (scheduler_.preemptions() > 0) {
      RH_LOG(kWarning, "the KV cache was full, and ", Count(scheduler_.preemptions(), "sequence"),
             " had to be computed again; rollout.memory_fraction sets its size");
    }
    return std::move(reply_);
  }

 private:
  int PromptOf(int sequence) const { return request_.sequences(sequence).prompt(); }
  std::span<const int32_t> TokensOf(int sequence) const {
    return reply_.completions(sequence).tokens();
  }

  absl::Status Prefill(const DecodeScheduler::Prefill& prefill) {
    wire::MicroBatch batch;
    std::vector<const DecodeScheduler::CachedTokens*> held;
    std::vector<int64_t> ends;
    // Maps each prompt to its segment in the batch, which is also its row of the logits.
    std::map<int, int> places;
    for (const int prompt : prefill.prompts) {
      for (const wire::Image& image : request_.prompts(prompt).images())
        (*batch.add_images() = image).set_start(batch.tokens_size() + image.start());
      places[prompt] = AddSegment(batch, request_.prompts(prompt).tokens());
      held.push_back(&scheduler_.OfPrompt(prompt));
      ends.push_back(batch.tokens_size() - 1);
    }
    for (const int sequence : prefill.resumed) {
      held.push_back(&scheduler_.OfResponse(sequence));
      AddSegment(batch, TokensOf(sequence).first(held.back()->tokens), places[PromptOf(sequence)]);
    }
    AssignMropePositions(batch);
    const at::Tensor logits = runner_.Prefill(batch, request_.pixels(), held, ends);

    for (std::span rest = prefill.unstarted; !rest.empty();) {
      const std::span some = rest.first(std::min<size_t>(rest.size(), kMaxDecodeRows));
      std::vector<int64_t> rows(some.size());
      std::ranges::transform(some, rows.begin(), [&](int one) { return places[PromptOf(one)]; });
      RH_TRY(Sample(some, logits.index_select(0, ToIndex(rows, mesh_.device))));
      rest = rest.subspan(some.size());
    }
    return absl::OkStatus();
  }

  absl::Status Decode(const std::vector<int>& sequences) {
    std::vector<ModelRunner::Row> rows;
    rows.reserve(sequences.size());
    for (const int sequence : sequences) {
      const wire::GenerateRequest::Prompt& prompt = request_.prompts(PromptOf(sequence));
      rows.push_back({TokensOf(sequence).back(),
                      PositionAfter(prompt.tokens_size(), prompt.images()) +
                          std::ssize(TokensOf(sequence)) - 1,
                      &scheduler_.OfPrompt(PromptOf(sequence)), &scheduler_.OfResponse(sequence)});
    }
    return Sample(sequences, runner_.Decode(rows));
  }

  absl::Status Sample(std::span<const int> sequences, const at::Tensor& logits) {
    const TraceSpan span("sample");
    const wire::Sampling& sampling = request_.sampling();
    std::vector<double> uniforms(sequences.size());
    std::ranges::transform(sequences, uniforms.begin(), [&](int sequence) {
      return RandomUnit({request_.sequences(sequence).random_stream(), TokensOf(sequence).size()});
    });
    const at::Tensor on_device = SampleVocabParallel(
        mesh_.tensor, logits, weights_.layout->config.vocab_size,
        ToTensor(uniforms, at::TensorOptions(mesh_.device).dtype(at::kDouble)), sampling);
    mesh_.Settle();
    const at::Tensor drawn = on_device.cpu();

    wire::Finished finished;
    for (size_t i = 0; i < sequences.size(); ++i) {
      const auto token = static_cast<int32_t>(drawn.const_data_ptr<double>()[2 * i]);
      const auto logprob = static_cast<float>(drawn.const_data_ptr<double>()[2 * i + 1]);
      if (!std::isfinite(logprob)) {
        return ToStatus(MakeError(
            v1::Error::NON_FINITE,
            absl::StrCat("the logits are not finite at weight version ", weights_.version),
            "At version 0 the model's files are at fault; later, lower optimizer.lr."));
      }
      wire::Completion& completion = *reply_.mutable_completions(sequences[i]);
      completion.add_tokens(token);
      completion.add_logprobs(logprob);
      completion.set_stopped(std::ranges::count(sampling.stop_tokens(), token) > 0);
      const bool ends =
          completion.stopped() || completion.tokens_size() == sampling.max_new_tokens();
      scheduler_.CountToken(sequences[i], ends);
      if (ends && options_.on_finished) (*finished.add_completions() = completion).clear_logprobs();
    }
    if (!finished.completions().empty()) options_.on_finished(finished);
    return absl::OkStatus();
  }

  const Weights& weights_;
  const DeviceMesh& mesh_;
  const wire::GenerateRequest& request_;
  const GenerateOptions& options_;
  const int64_t page_tokens_;
  DecodeScheduler scheduler_;
  ModelRunner runner_;
  wire::GenerateReply reply_;
};

absl::Status CheckGenerateRequest(const wire::GenerateRequest& request, int64_t vocab_size) {
  const auto is_token = [&](int32_t token) { return token >= 0 && token < vocab_size; };
  const auto is_prompt = [&](const wire::GenerateRequest::Prompt& prompt) {
    return !prompt.tokens().empty() && std::ranges::all_of(prompt.tokens(), is_token);
  };
  const auto has_prompt = [&](const wire::GenerateRequest::Sequence& sequence) {
    return sequence.prompt() >= 0 && sequence.prompt() < request.prompts_size();
  };
  if (!std::ranges::all_of(request.prompts(), is_prompt) ||
      !std::ranges::all_of(request.sequences(), has_prompt)) {
    return absl::OutOfRangeError(
        "every sequence needs a prompt of tokens from the model's vocabulary");
  }
  for (const wire::GenerateRequest::Prompt& prompt : request.prompts())
    RH_TRY(CheckImagePlaces(prompt.images(), prompt.tokens_size()));
  const wire::Sampling& sampling = request.sampling();
  if (sampling.max_new_tokens() < 1 || sampling.temperature() <= 0 || sampling.top_p() <= 0) {
    return absl::OutOfRangeError("max_new_tokens, temperature and top_p must be positive");
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<wire::GenerateReply> GenerateCompletions(const Weights& weights,
                                                        const DeviceMesh& mesh,
                                                        const wire::GenerateRequest& request,
                                                        const GenerateOptions& options) {
  RH_TRY(CheckGenerateRequest(request, weights.layout->config.vocab_size));
  const c10::InferenceMode no_autograd;
  return Generator(weights, mesh, request, options).Run();
}

}  // namespace rankherd
