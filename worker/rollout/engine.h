// Engine generates completions for a changing set of requests. The scheduler decides what each pass
// computes, the runner computes it and samples tokens, and this class collects those and ends
// sequences.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "batch/decode_scheduler.h"
#include "batch/stop_strings.h"
#include "batch/work_sizes.h"
#include "worker/memory/device.h"
#include "worker/rollout/runner.h"
#include "worker/rollout/token_reports.h"

namespace rankherd {

struct EngineOptions {
  // The KV cache grows with the requests, up to `cache_bytes` or `least_cache_tokens`, whichever
  // is more.
  int64_t cache_bytes = 0;
  int64_t least_cache_tokens = 0;
  // Whether to decode with CUDA graphs, and to enqueue each pass before the previous one has ended.
  bool graphs = false;
  // The number of tokens in a page of the KV cache. If this is unset, the device's default is used.
  std::optional<int64_t> page_tokens = {};
  int64_t prefill_tokens = kPrefillTokens;
  // Whether requests may ask for the experts that their tokens have visited.
  bool records_routing = false;
};

// All ranks of a tensor-parallel group must have the same options, and make the same calls.
class Engine {
 public:
  // `weights` and `mesh` must outlive the engine. The weights may change between calls.
  Engine(const Weights& weights, const DeviceMesh& mesh, const EngineOptions& options);

  // Adds and aborts requests, and then runs passes until no request is left or `max_passes` have
  // run. If the weights have a new version, unfinished sequences are first computed again with it.
  wire::StepReply Step(const wire::StepRequest& step);

  // Empties the KV cache, and frees its memory.
  void Release();

 private:
  struct Request {
    wire::GenerationRequest message;
    // The request's sequences have consecutive ids, starting with this one.
    int64_t first_sequence = 0;
    int unfinished = 0;
  };

  struct Response {
    Request* request;
    wire::Completion completion = {};
    StopStringFinder stop_finder = {};
    // The number of tokens that have been reported as additions.
    int streamed = 0;
  };

  struct LaunchedPass {
    // The sequence of each draw, in ascending order.
    std::vector<int64_t> sequences;
    Pending collectives;
    Download drawn;
    TokenReports reports;
    std::optional<Download> probed;
  };

  Engine(const Weights& weights, const DeviceMesh& mesh, const EngineOptions& options,
         const CachePlan& plan);

  // Returns the reason why the engine cannot serve `request`, or an empty string if it can.
  std::string WhyRefused(const wire::GenerationRequest& request) const;
  void Add(const wire::GenerationRequest& message, wire::StepReply& reply);
  void Abort(int64_t request);
  void Remove(int64_t sequence);
  void Invalidate();

  // Returns the most of the cache that the samples which fit into a batch can come to need.
  CacheSize WantedSize() const;
  // Enqueues a pass. `ahead_of` is the pass before it, if that pass's tokens are not known yet.
  LaunchedPass Launch(const DecodeScheduler::Pass& pass, const LaunchedPass* ahead_of,
                      wire::StepReply& reply);
  // Waits for a pass, and adds its tokens. `is_followed` says whether another has been launched.
  void Collect(LaunchedPass& pass, bool is_followed, wire::StepReply& reply);
  void AddToken(int64_t sequence, int32_t token, float logprob, wire::StepReply& reply);
  void Finish(int64_t sequence, wire::StepReply& reply);
  // Gives the response's stop string finder one more token, and returns what it has found.
  std::string_view FindStopString(Response& response, int32_t token) const;
  void ReportAdditions(wire::StepReply& reply);

  const Weights& weights_;
  const DeviceMesh& mesh_;
  DecodeScheduler scheduler_;
  ModelRunner runner_;
  std::vector<std::string> token_texts_;
  std::map<int64_t, Request> requests_;
  // The response of each unfinished sequence, by the sequence's id.
  std::map<int64_t, Response> responses_;
  int64_t next_sequence_ = 0;
  // The version of the weights that computed the cache's contents.
  int64_t version_ = -1;
  // What finished samples have left in the cache, if their requests asked to be retained.
  CacheSize retained_;
  int64_t reported_preemptions_ = 0;
};

}  // namespace rankherd
