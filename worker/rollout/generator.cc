#include "worker/rollout/generator.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <utility>

#include "common/random.h"
#include "common/status.h"
#include "common/trace.h"
#include "plan/batch_plan.h"
#include "plan/work_sizes.h"
#include "rankherd/progress.h"
#include "worker/model/decoder.h"
#include "worker/model/device.h"
#include "worker/model/packed_attention.h"
#include "worker/parallel/block_fetcher.h"
#include "worker/rollout/kv_cache.h"
#include "worker/rollout/sampler.h"

namespace rankherd {
namespace {

// Under ZeRO 3, every pass over the model needs the shards of all replicas, whose sequences end at
// different times. So they vote before each pass, and go on for as long as any has a sequence left.
bool AnotherPass(const DeviceMesh& mesh, bool wanted) {
  return mesh.replicas.Agree(wanted ? 1 : 0, Reduction::kMax, "another_pass") == 1;
}

struct Row {
  int64_t prompt_length() const { return prompt->tokens_size(); }

  const wire::GenerateRequest::Prompt* prompt;
  uint64_t random_stream;
  wire::Completion* completion;
};

std::vector<int64_t> PromptLengths(const std::vector<Row>& rows) {
  std::vector<int64_t> lengths(rows.size());
  std::ranges::transform(rows, lengths.begin(), &Row::prompt_length);
  return lengths;
}

// Sequences that are decoded together.
class Wave {
 public:
  Wave(const Weights& weights, const DeviceMesh& mesh, const wire::Sampling& sampling,
       const OnFinished& on_finished, std::vector<Row> rows)
      : weights_(weights),
        mesh_(mesh),
        decoder_(*weights.layout, mesh),
        sampling_(sampling),
        on_finished_(on_finished),
        device_(mesh.device),
        rows_(std::move(rows)),
        cache_(weights, PromptLengths(rows_), sampling.max_new_tokens() - 1) {}

  absl::Status Run() {
    std::vector<at::Tensor> prefilled;
    for (int64_t row = 0; row < std::ssize(rows_);) prefilled.push_back(Prefill(row));
    RH_TRY(Draw(at::cat(std::exchange(prefilled, {}))));
    while (!rows_.empty()) RH_TRY(Draw(Decode()));
    return absl::OkStatus();
  }

 private:
  // The logits after the tokens at `ends`.
  template <class AttendInLayer>
  at::Tensor Forward(const at::Tensor& tokens, const at::Tensor& positions, const at::Tensor& ends,
                     AttendInLayer attend) const {
    const WeightLayout& layout = *weights_.layout;
    AnotherPass(mesh_, /*wanted=*/true);
    BlockFetcher blocks(weights_, mesh_.replicas, BlockFetcher::Pass::kForward);
    at::Tensor stream = decoder_.Embed(blocks.Fetch(0), tokens);
    const Rotary rotary(layout.config.rope, positions.unsqueeze(0), stream.scalar_type());
    for (int64_t layer = 0; layer < layout.config.layers; ++layer) {
      ReportProgress();
      stream = decoder_.Layer(layer + 1, blocks.Fetch(layer + 1), stream, rotary,
                              std::bind_front(attend, layer));
    }
    const at::Tensor normed = decoder_.Head(blocks.Fetch(layout.head_block()), stream, ends);
    return decoder_.Logits(normed, blocks.Fetch(layout.unembedding_block()).Unembedding(),
                           sampling_.temperature());
  }

  // Takes as many rows from `row` on as fit one pass, and returns the logits at the end of each
  // one's prompt.
  at::Tensor Prefill(int64_t& row) {
    const TraceSpan span("prefill");
    wire::MicroBatch batch;
    std::vector<int64_t> sources;
    std::vector<int64_t> places;
    std::vector<int64_t> ends;
    for (; row < std::ssize(rows_); ++row) {
      const int64_t length = rows_[row].prompt_length();
      if (ends.empty() || rows_[row].prompt != rows_[row - 1].prompt) {
        if (!ends.empty() && batch.tokens_size() + length > kPrefillTokens) break;
        AddSegment(batch, rows_[row].prompt->tokens());
      }
      for (int64_t i = 0; i < length; ++i) {
        sources.push_back(batch.tokens_size() - length + i);
        places.push_back(cache_.PromptPlace(row, length, i));
      }
      ends.push_back(batch.tokens_size() - 1);
    }

    const PackedAttention attention(ShareOfBatch(batch, Mesh(), 0), Group(), device_);
    const at::Tensor from = ToIndex(sources, device_);
    const at::Tensor to = ToIndex(places, device_);
    const auto attend = [&](int64_t layer, const at::Tensor& query, const at::Tensor& key,
                            const at::Tensor& value) {
      ReportProgressOn(device_);  // In decoding, the host waits for each token anyway.
      cache_.StorePrompts(layer, to, key.index_select(0, from), value.index_select(0, from));
      return attention(/*layer=*/{}, query, key, value);
    };
    return Forward(ToIndex(batch.tokens(), device_), ToIndex(batch.positions(), device_),
                   ToIndex(ends, device_), attend);
  }

  // Feeds each row its latest token.
  at::Tensor Decode() {
    const TraceSpan span("decode");
    std::vector<int64_t> tokens;
    std::vector<int64_t> positions;
    for (const Row& row : rows_) {
      tokens.push_back(*row.completion->tokens().rbegin());
      positions.push_back(row.prompt_length() + row.completion->tokens_size() - 1);
    }
    cache_.Advance();
    return Forward(ToIndex(tokens, device_), ToIndex(positions, device_),
                   at::arange(std::ssize(rows_), at::TensorOptions(device_).dtype(at::kLong)),
                   std::bind_front(&KvCache::Attend, &cache_));
  }

  absl::Status Draw(const at::Tensor& logits) {
    const TraceSpan span("sample");
    std::vector<double> uniforms;
    uniforms.reserve(rows_.size());
    for (const Row& row : rows_) {
      uniforms.push_back(
          RandomUnit({row.random_stream, static_cast<uint64_t>(row.completion->tokens_size())}));
    }
    const at::Tensor on_device = SampleTogether(
        mesh_.tensor, logits, weights_.layout->config.vocab_size,
        ToTensor(uniforms, at::TensorOptions(device_).dtype(at::kDouble)), sampling_);
    mesh_.Settle();
    const at::Tensor drawn = on_device.cpu();
    for (size_t i = 0; i < rows_.size(); ++i) {
      const auto token = static_cast<int32_t>(drawn.const_data_ptr<double>()[2 * i]);
      const auto logprob = static_cast<float>(drawn.const_data_ptr<double>()[2 * i + 1]);
      if (!std::isfinite(logprob)) {
        return ToStatus(MakeError(
            v1::Error::NON_FINITE,
            absl::StrCat("the logits are not finite at weight version ", weights_.version),
            "At version 0 the model's files are at fault; later, lower optimizer.lr."));
      }
      wire::Completion& completion = *rows_[i].completion;
      completion.add_tokens(token);
      completion.add_logprobs(logprob);
      completion.set_stopped(std::ranges::count(sampling_.stop_tokens(), token) > 0);
    }
    RetireFinished();
    return absl::OkStatus();
  }

  void RetireFinished() {
    wire::Finished finished;
    // Backwards, so that the last row is always a live one by the time it is moved.
    for (int64_t row = std::ssize(rows_) - 1; row >= 0; --row) {
      const wire::Completion& completion = *rows_[row].completion;
      if (!completion.stopped() && completion.tokens_size() < sampling_.max_new_tokens()) continue;
      if (on_finished_) (*finished.add_completions() = completion).clear_logprobs();
      if (const int64_t last = std::ssize(rows_) - 1; row != last) {
        cache_.MoveRow(last, row);
        rows_[row] = rows_[last];
      }
      rows_.pop_back();
    }
    if (!finished.completions().empty()) on_finished_(finished);
  }

  const Weights& weights_;
  const DeviceMesh& mesh_;
  const Decoder decoder_;
  const wire::Sampling& sampling_;
  const OnFinished& on_finished_;
  const at::Device device_;
  std::vector<Row> rows_;
  KvCache cache_;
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
                                                        int64_t cache_bytes,
                                                        const OnFinished& on_finished) {
  RH_TRY(CheckGenerateRequest(request, weights.layout->config.vocab_size));
  const c10::InferenceMode no_autograd;
  const int64_t cache_tokens = cache_bytes / KvCache::BytesPerToken(weights);
  wire::GenerateReply reply;
  for (auto next = request.sequences().begin(); next != request.sequences().end();) {
    std::vector<Row> rows;
    for (int64_t longest = 0; next != request.sequences().end() && std::ssize(rows) < kMaxWaveRows;
         ++next) {
      const wire::GenerateRequest::Prompt& prompt = request.prompts(next->prompt());
      longest = std::max<int64_t>(longest, prompt.tokens_size());
      const int64_t needed =
          (std::ssize(rows) + 1) * (longest + request.sampling().max_new_tokens());
      if (!rows.empty() && needed > cache_tokens) break;
      rows.push_back({&prompt, next->random_stream(), reply.add_completions()});
      rows.back().completion->set_sequence(reply.completions_size() - 1);
    }
    RH_TRY(Wave(weights, mesh, request.sampling(), on_finished, std::move(rows)).Run());
  }
  while (AnotherPass(mesh, /*wanted=*/false))
    BlockFetcher(weights, mesh.replicas, BlockFetcher::Pass::kForward).FetchAll();
  return reply;
}

}  // namespace rankherd
