// GenerationService turns requests for completions into futures. It drives the rollout from its own
// thread, so that generation goes on whatever the driver's main thread is waiting for.
#pragma once

#include <atomic>
#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <thread>
#include <vector>

#include "common/mailbox.h"
#include "rankherd/samples.h"
#include "runtime/client/promise.h"
#include "training/roles/begun_samples.h"
#include "training/roles/engine_clock.h"
#include "training/roles/model_actors.h"

namespace rankherd {

// Converts a completion that answers the prompt with this index.
Completion CompletionOf(const wire::Completion& drawn, int prompt);

// Call the public methods only on the driver's main thread, apart from Stream() and Abort().
class GenerationService {
 public:
  // A Drawn is a completion with the replica that sampled it. Its `sample` counts within its group.
  struct Drawn {
    wire::Completion completion;
    // This is unset if an earlier driver's rollout has sampled any of the tokens.
    std::optional<int> replica = {};
  };
  using OnEnd = std::function<void(int request, const std::vector<Drawn>&)>;
  // A `piece` has the next tokens of one sample, or the whole sample if that has ended.
  using OnProgress = std::function<void(const wire::Completion& piece, bool has_ended)>;

  struct Batch {
    // One request for each prompt. The service gives them their ids.
    std::vector<wire::GenerationRequest> requests;
    int64_t conversation = 0;
    // A reproducible batch starts only when the previous one has ended, and nothing about its
    // passes depends on timing. It then has the same bits in every run, unless other requests join
    // it.
    bool reproducible = false;
    // If this is set, it gets each completion as soon as that has ended.
    std::shared_ptr<Mailbox<Completion>> ended = nullptr;
    Drills drills = {};
    // The completions that an earlier driver got for some of the requests, by the request's index.
    // Those requests are not run. A reproducible batch must have them for all requests or for none.
    std::map<int, std::vector<wire::Completion>> recalled = {};
    // If this is set, it is called on the service's thread for each request that has been run.
    OnEnd on_end = nullptr;
    // The samples that are to be continued, by the request's index. That changes their rounding, so
    // a reproducible batch has none.
    std::map<int, BegunSamples> begun = {};
    // These follow some of the requests, by the request's index, on the service's thread.
    std::map<int, OnProgress> on_progress = {};
  };

  // An OnOutput gets any tokens that a sample streams, and then the whole completion or an error.
  // It runs on the service's thread.
  using OnOutput = std::function<void(absl::StatusOr<wire::Completion>, bool is_final)>;

  GenerationService(ActorGroup<builtin::Rollout> actors, const v1::JobSpec& spec, bool on_gpu);

  ~GenerationService();

  const ActorGroup<builtin::Rollout>& actors() const { return actors_; }

  // Returns a future of each request's completions.
  std::vector<Future<std::vector<Completion>>> Submit(Batch batch);
  // Adds a request for one sample to the running batch, and returns an id for Abort(). A caller on
  // another thread must be covered by Expect().
  int64_t Stream(wire::GenerationRequest request, int64_t conversation, OnOutput on_output);
  void Abort(int64_t id);
  // Announces that requests may be streamed until all of `work` is ready, which Drain() awaits.
  // The rollout's next calls carry `drills`.
  void Expect(const std::vector<Future<std::vector<Completion>>>& work, const Drills& drills);
  // Provides the text of each token, which requests with stop strings need.
  void SetTokenTexts(std::vector<std::string> texts);
  // Tells the service that new weights have made the replicas' caches useless.
  void ForgetConversations();

  // Waits until all requests have ended, and has the rollout free its KV cache.
  void Drain();
  // Drains the rollout if it is colocated, so that another role can use the devices and the
  // weights.
  void MakeRoom();
  // Returns the first error of a rank that no request has failed with, because all had ended. If
  // there is no request, it first waits for the calls that are still under way.
  absl::Status CheckIdleReplicas();

  // Returns the peak memory of the rollout's fullest worker since the last call, or 0 if it has not
  // run since then.
  int64_t TakePeakBytes() { return peak_bytes_.exchange(0); }

 private:
  // A Group is the samples of one prompt. Several replicas may each serve a part of them.
  struct Group {
    Promise<std::vector<Completion>> promise;
    int prompt = 0;
    std::shared_ptr<Mailbox<Completion>> ended = nullptr;
    std::shared_ptr<const OnEnd> on_end = nullptr;
    // A group from Stream() has this, and nobody holds its promise's future.
    OnOutput on_output = nullptr;
    OnProgress on_progress = nullptr;
    bool reproducible = false;
    std::vector<Drawn> drawn = {};
    int unfinished = 0;
    std::vector<int64_t> parts = {};
  };
  struct Part {
    int64_t group;
    int first_sample;
  };
  struct QueuedBatch {
    int64_t first_group;
    Batch batch;
  };
  using Tasks = Mailbox<std::function<void()>>;

  std::vector<Future<std::vector<Completion>>> Enqueue(Batch batch);

  // The remaining methods run on the service's thread.
  void Serve();
  void Start(QueuedBatch queued);
  void AddParts(int64_t group, wire::GenerationRequest request, int parts, int64_t conversation);
  void Continue(int64_t group, const wire::GenerationRequest& request, BegunSamples begun,
                int64_t conversation);
  void AddPart(Part part, wire::GenerationRequest request, int64_t conversation);
  void Grow(const wire::Completion& addition);
  void Complete(const wire::Completion& completion, int replica);
  void EndSample(int64_t group, int sample);
  // Ends a group, whose future fails unless `status` is OK. It does nothing if the group has ended.
  void End(int64_t group, const absl::Status& status);

  const ActorGroup<builtin::Rollout> actors_;
  const int replicas_;
  const bool is_colocated_;
  const std::shared_ptr<Tasks> tasks_ = std::make_shared<Tasks>();
  std::atomic<int64_t> peak_bytes_ = 0;
  std::atomic<int64_t> next_group_ = 0;

  // These belong to the main thread.
  bool may_hold_memory_ = false;
  std::vector<Future<std::vector<Completion>>> expected_;
  // The reproducible batches that were recalled since the prefix cache was last emptied. They are
  // run after all if another batch follows, whose rounding depends on what they leave in the cache.
  std::vector<Batch> skipped_;

  // These belong to the service's thread.
  EngineClock clock_;
  std::map<int64_t, Group> groups_;
  std::map<int64_t, Part> parts_;
  int64_t next_part_ = 0;
  std::deque<QueuedBatch> queued_;
  // The number of unfinished groups of the reproducible batch that has started.
  int64_t reproducible_groups_ = 0;
  std::vector<Promise<bool>> awaiting_idle_;
  std::vector<Promise<bool>> awaiting_check_;
  absl::Status unseen_failure_;

  std::jthread thread_;
};

}  // namespace rankherd
