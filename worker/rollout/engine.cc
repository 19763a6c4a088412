#include "worker/rollout/engine.h"

#include <algorithm>
#include <cmath>
#include <ranges>
#include <utility>

#include "absl/hash/hash.h"
#include "batch/batch_images.h"
#include "batch/version_spans.h"
#include "common/log.h"
#include "common/random.h"
#include "common/text.h"
#include "rankherd/progress.h"

namespace rankherd {
namespace {

// All images have the same token id, so their tokens get keys from a hash of the image instead. The
// top bit sets those keys apart from token ids. A prompt that needs the logits of all its tokens
// starts with a key of its own, which comes from the id of its `sequence`, so that none is cached.
std::vector<CacheKey> CacheKeysOf(const wire::GenerationRequest& request, int64_t sequence) {
  std::vector<CacheKey> keys(request.tokens().begin(), request.tokens().end());
  for (const wire::Image& image : request.images()) {
    const uint64_t hash =
        absl::HashOf(request.pixels(image.number()), image.rows(), image.columns());
    for (int i = 0; i < TokensOf(image); ++i)
      keys[image.start() + i] = RandomBits({hash, static_cast<uint64_t>(i)}) | CacheKey{1} << 63;
  }
  if (request.sampling().scores_prompt())
    keys.front() = RandomBits({static_cast<uint64_t>(sequence)}) | CacheKey{1} << 63;
  return keys;
}

// A response's last token is never fed back into the model, so it needs no room in the cache.
int64_t MaxCachedTokens(const wire::GenerationRequest& request) {
  return int64_t{request.tokens_size()} + request.sampling().max_new_tokens() - 1;
}

void AddFailure(int64_t request, std::string cause, bool non_finite, wire::StepReply& reply) {
  wire::StepReply::Failure& failure = *reply.add_failures();
  failure.set_request(request);
  failure.set_cause(std::move(cause));
  failure.set_non_finite(non_finite);
}

}  // namespace

Engine::Engine(const Weights& weights, const DeviceMesh& mesh, const EngineOptions& options)
    : Engine(
          weights, mesh, options,
          KvCache::PlanFor(weights, options.page_tokens.value_or(PageTokens(mesh.device.is_cuda())),
                           options.records_routing)) {}

Engine::Engine(const Weights& weights, const DeviceMesh& mesh, const EngineOptions& options,
               const CachePlan& plan)
    : weights_(weights),
      mesh_(mesh),
      scheduler_(plan.LimitsFor(static_cast<double>(options.cache_bytes),
                                options.least_cache_tokens, options.prefill_tokens)),
      runner_(weights, mesh, plan, scheduler_.limits(), options.graphs) {}

wire::StepReply Engine::Step(const wire::StepRequest& step) {
  const c10::InferenceMode no_autograd;
  if (std::exchange(version_, weights_.version) != weights_.version) Invalidate();
  if (!step.token_texts().empty())
    token_texts_.assign(step.token_texts().begin(), step.token_texts().end());
  wire::StepReply reply;
  for (const wire::GenerationRequest& request : step.add()) Add(request, reply);
  for (const int64_t request : step.abort()) Abort(request);

  std::optional<LaunchedPass> ahead;
  for (int left = step.max_passes(); left > 0; --left) {
    if (!ahead && responses_.empty()) {
      if (runner_.RunIdle()) continue;
      break;
    }
    if (!ahead) scheduler_.Reserve(WantedSize() + retained_);
    LaunchedPass current =
        ahead ? std::move(*ahead) : Launch(scheduler_.Schedule(), /*ahead_of=*/nullptr, reply);
    ahead.reset();
    if (runner_.uses_graphs() && left > 1 && !current.probed) {
      if (const auto next = scheduler_.ScheduleAhead()) ahead = Launch(*next, &current, reply);
    }
    Collect(current, ahead.has_value(), reply);
  }
  ReportAdditions(reply);
  reply.set_cache_tokens(scheduler_.limits().LongestSequence());
  reply.set_waiting(static_cast<int32_t>(scheduler_.waiting()));
  return reply;
}

void Engine::Release() {
  Invalidate();
  runner_.Release();
}

void Engine::Invalidate() {
  const int64_t preemptions = scheduler_.preemptions();
  if (const int64_t count = preemptions - std::exchange(reported_preemptions_, preemptions)) {
    RH_LOG(kWarning, "the KV cache was full, and ", Count(count, "sequence"),
           " had to be preempted; rollout.memory_fraction sets its size");
  }
  scheduler_.Invalidate();
  retained_ = {};
}

std::string Engine::WhyRefused(const wire::GenerationRequest& request) const {
  const auto is_token = [&](int32_t token) {
    return token >= 0 && token < weights_.layout->config.vocab_size;
  };
  const auto has_pixels = [&](const wire::Image& image) {
    return image.number() >= 0 && image.number() < request.pixels_size();
  };
  const wire::Sampling& sampling = request.sampling();
  if (request.tokens().empty() || !std::ranges::all_of(request.tokens(), is_token))
    return "its prompt must have tokens, all from the model's vocabulary";
  if (!CheckImagePlaces(request.images(), request.tokens_size()).ok() ||
      !std::ranges::all_of(request.images(), has_pixels))
    return "its images overlap, do not fit their tokens, or have no pixels";
  if (request.random_streams().empty() || sampling.max_new_tokens() < 1 ||
      !(sampling.temperature() > 0) || !(sampling.top_p() > 0))
    return "its number of samples, max_new_tokens, temperature and top_p must be above 0";
  if (request.drawn_before() < 0 || request.drawn_before() >= request.tokens_size() ||
      (sampling.scores_prompt() && request.random_streams_size() > 1))
    return "its drawn_before does not fit its prompt, or it scores a prompt for several samples";
  if (!sampling.stop_strings().empty() && token_texts_.empty())
    return "it has stop strings, and the engine has not been sent the text of the tokens";
  if (sampling.reports_routing() && !runner_.cache().plan().records_routing())
    return "it asks for its routing, which the engine does not record";
  if (const absl::Status status =
          CheckSequenceLength(weights_.layout->config, MaxCachedTokens(request));
      !status.ok())
    return std::string(status.message());
  const int64_t longest = scheduler_.limits().LongestSequence();
  if (MaxCachedTokens(request) > longest) {
    return absl::StrCat("its prompt of ", Count(request.tokens_size(), "token"), " and up to ",
                        sampling.max_new_tokens(), " new ones do not fit into the KV cache of ",
                        longest, " tokens; lower max_new_tokens, or raise rollout.memory_fraction");
  }
  return "";
}

void Engine::Add(const wire::GenerationRequest& message, wire::StepReply& reply) {
  if (std::string cause = WhyRefused(message); !cause.empty())
    return AddFailure(message.id(), std::move(cause), /*non_finite=*/false, reply);
  const int samples = message.random_streams_size();
  const auto [entry, is_new] =
      requests_.try_emplace(message.id(), Request{message, next_sequence_, samples});
  TORCH_CHECK(is_new, "two unfinished requests have the id ", message.id());

  const auto keys =
      std::make_shared<const std::vector<CacheKey>>(CacheKeysOf(message, next_sequence_));
  for (int sample = 0; sample < samples; ++sample, ++next_sequence_) {
    scheduler_.Add(next_sequence_, keys, MaxCachedTokens(message));
    Response& response = responses_[next_sequence_] = {&entry->second};
    response.completion.set_request(message.id());
    response.completion.set_sample(sample);
    for (const int32_t token : std::span(message.tokens()).last(message.drawn_before()))
      FindStopString(response, token);
  }
  ReportProgress();
}

void Engine::Abort(int64_t request) {
  const auto found = requests_.find(request);
  if (found == requests_.end()) return;
  const int64_t first = found->second.first_sequence;
  const int64_t end = first + found->second.message.random_streams_size();
  for (int64_t sequence = first; sequence < end; ++sequence) {
    if (responses_.contains(sequence)) Remove(sequence);
  }
}

void Engine::Remove(int64_t sequence) {
  Request& request = *responses_.extract(sequence).mapped().request;
  scheduler_.Remove(sequence);
  if (--request.unfinished == 0) requests_.erase(request.message.id());
}

CacheSize Engine::WantedSize() const {
  const CacheLimits& limits = scheduler_.limits();
  CacheSize size;
  const Request* previous = nullptr;
  for (const auto& [sequence, response] : responses_ | std::views::take(limits.rows)) {
    const wire::GenerationRequest& message = response.request->message;
    if (std::exchange(previous, response.request) != response.request)
      size = size + limits.SizeOfPrompt(message.tokens_size());
    size = size + limits.SizeOfResponse(message.sampling().max_new_tokens());
  }
  return size;
}

Engine::LaunchedPass Engine::Launch(const DecodeScheduler::Pass& pass, const LaunchedPass* ahead_of,
                                    wire::StepReply& reply) {
  runner_.cache().Reserve(scheduler_.size());
  runner_.cache().Apply(pass.forks);
  std::vector<ModelRunner::Span> spans;
  spans.reserve(pass.spans.size());
  TokenReports reports(weights_.layout->config.vocab_size);
  for (const DecodeScheduler::Span& span : pass.spans) {
    const int64_t sequence = span.sequence;
    Response& response = responses_.at(sequence);
    spans.push_back({span, &response.request->message, response.completion.tokens(),
                     &scheduler_.TableOf(sequence), &scheduler_.WindowOf(sequence)});
    if (ahead_of != nullptr) {
      spans.back().drawn_by =
          std::ranges::lower_bound(ahead_of->sequences, sequence) - ahead_of->sequences.begin();
    }
    reports.AddPrompt(spans.back(), spans.size() - 1, response.completion);
    reply.set_computed_tokens(reply.computed_tokens() + span.count);
  }
  std::vector<int64_t> sequences;
  std::vector<ModelRunner::Draw> draws;
  for (const auto& [sequence, output] : pass.draws) {
    Response& response = responses_.at(sequence);
    const wire::GenerationRequest& request = response.request->message;
    const wire::Sampling& own = request.sampling();
    const uint64_t number =
        request.drawn_before() + response.completion.tokens_size() + (ahead_of != nullptr ? 1 : 0);
    sequences.push_back(sequence);
    draws.push_back({pass.outputs[output],
                     {own.temperature(), static_cast<double>(own.top_k()), own.top_p(), own.min_p(),
                      RandomUnit({request.random_streams(response.completion.sample()), number})}});
    reports.AddDraw(draws.back(), std::ssize(draws) - 1, own, response.completion);
  }
  const ModelRunner::Outputs outputs = runner_.Run(spans, draws, reports.probes(), reports.top());
  Download drawn(outputs.drawn);
  std::optional<Download> probed;
  if (outputs.probed.defined()) probed.emplace(outputs.probed);
  return {std::move(sequences), mesh_.tensor.Latest(), std::move(drawn), std::move(reports),
          std::move(probed)};
}

void Engine::Collect(LaunchedPass& pass, bool is_followed, wire::StepReply& reply) {
  is_followed ? pass.collectives.Settle() : mesh_.Settle();
  if (pass.probed) pass.reports.Store(pass.probed->Get());
  const double* found = pass.drawn.Get().const_data_ptr<double>();
  // All sequences get their tokens before any is removed, so that the cache keeps no stand-in key.
  // A sequence is gone if it ended in the previous pass.
  for (size_t i = 0; i < pass.sequences.size(); ++i) {
    if (responses_.contains(pass.sequences[i]))
      scheduler_.Extend(pass.sequences[i], static_cast<CacheKey>(found[2 * i]));
  }
  for (size_t i = 0; i < pass.sequences.size(); ++i) {
    // The sequence is also gone if another sample of its request has just failed.
    if (!responses_.contains(pass.sequences[i])) continue;
    AddToken(pass.sequences[i], static_cast<int32_t>(found[2 * i]),
             static_cast<float>(found[2 * i + 1]), reply);
  }
}

void Engine::AddToken(int64_t sequence, int32_t token, float logprob, wire::StepReply& reply) {
  Response& response = responses_.at(sequence);
  wire::Completion& completion = response.completion;
  if (!std::isfinite(logprob)) {
    const int64_t request = completion.request();
    AddFailure(request, absl::StrCat("the logits are not finite at weight version ", version_),
               /*non_finite=*/true, reply);
    return Abort(request);
  }
  if (completion.tokens().empty())
    completion.set_cached_tokens(static_cast<int32_t>(scheduler_.CachedPromptTokens(sequence)));
  completion.add_tokens(token);
  completion.add_logprobs(logprob);
  ExtendVersions(version_, /*tokens=*/1, completion);

  const wire::Sampling& sampling = response.request->message.sampling();
  completion.set_stopped(std::ranges::count(sampling.stop_tokens(), token) > 0);
  if (!completion.stopped()) completion.set_stop_string(FindStopString(response, token));
  if (completion.stopped() || !completion.stop_string().empty() ||
      completion.tokens_size() >= sampling.max_new_tokens())
    Finish(sequence, reply);
}

void Engine::Finish(int64_t sequence, wire::StepReply& reply) {
  Response& response = responses_.at(sequence);
  const wire::GenerationRequest& request = response.request->message;
  wire::Completion& completion = response.completion;
  if (request.retain()) {
    const CacheLimits& limits = scheduler_.limits();
    CacheSize left = limits.SizeOfPrompt(request.tokens_size() - completion.cached_tokens()) +
                     limits.SizeOfResponse(completion.tokens_size());
    // The next turn needs only the last of the sequence's recurrent states.
    left.states = std::min<int64_t>(left.states, 1);
    retained_ = retained_ + left;
  }
  if (request.sampling().reports_routing()) {
    // The copy waits for any pass that is under way, and that wait must notice a failed collective.
    mesh_.Settle();
    completion.set_routing(runner_.cache().RoutingOf(
        scheduler_.TableOf(sequence), completion.sample() == 0 ? 0 : request.tokens_size(),
        request.tokens_size() + completion.tokens_size() - 1));
  }
  *reply.add_completions() = std::move(completion);
  Remove(sequence);
}

std::string_view Engine::FindStopString(Response& response, int32_t token) const {
  const auto& stops = response.request->message.sampling().stop_strings();
  // A model's vocabulary may be larger than its tokenizer's, and the extra tokens have no text.
  if (stops.empty() || token >= std::ssize(token_texts_)) return "";
  return response.stop_finder.Append(token_texts_[token], stops);
}

void Engine::ReportAdditions(wire::StepReply& reply) {
  for (auto& [sequence, response] : responses_) {
    const wire::Completion& whole = response.completion;
    if (!response.request->message.sampling().streams() || response.streamed == whole.tokens_size())
      continue;
    const int first = std::exchange(response.streamed, whole.tokens_size());
    wire::Completion& addition = *reply.add_additions();
    addition.set_request(whole.request());
    addition.set_sample(whole.sample());
    addition.mutable_tokens()->Add(whole.tokens().begin() + first, whole.tokens().end());
    addition.mutable_logprobs()->Add(whole.logprobs().begin() + first, whole.logprobs().end());
    ExtendVersions(version_, addition.tokens_size(), addition);
    if (!whole.reports().empty())
      addition.mutable_reports()->Add(whole.reports().begin() + first, whole.reports().end());
    if (first == 0) *addition.mutable_prompt_reports() = whole.prompt_reports();
  }
}

}  // namespace rankherd
