#include "training/roles/engine_clock.h"

#include <algorithm>
#include <utility>

#include "batch/work_sizes.h"
#include "common/status.h"

namespace rankherd {
namespace {

// With a second call queued behind the running one, a device does not idle between calls.
constexpr size_t kCallsInFlight = 2;
// A call takes no further request once it has this many bytes, which only images can reach.
constexpr size_t kFullCallBytes = 128 << 20;

// A call's length bounds how long a new request or new weights wait. It is a number of passes and
// not a time, so that it is the same on all ranks and in every run.
int PassesPerCall(bool on_gpu) { return on_gpu ? 8 : 4; }

absl::Status StatusOf(const wire::StepReply::Failure& failure, int rank) {
  if (!failure.non_finite())
    return absl::OutOfRangeError("the rollout refused a request: " + failure.cause());
  v1::Error error =
      MakeError(v1::Error::NON_FINITE, failure.cause(),
                "At version 0 the model's files are at fault; later, lower optimizer.lr.");
  BlameActor(error, builtin::Rollout::kType, rank, builtin::Rollout::kStep.name);
  return ToStatus(error);
}

}  // namespace

EngineClock::EngineClock(ActorGroup<builtin::Rollout> actors, const Mesh& mesh, bool on_gpu,
                         Events events)
    : actors_(std::move(actors)),
      tp_(mesh.tp),
      lane_replicas_(Partition::OfWeights(mesh).divided ? mesh.dp : 1),
      passes_per_call_(PassesPerCall(on_gpu)),
      events_(std::move(events)),
      router_(mesh.dp, kMaxDecodeRows),
      replicas_(mesh.dp) {
  for (int first = 0; first < mesh.dp; first += lane_replicas_) lanes_.push_back({first});
}

void EngineClock::Add(wire::GenerationRequest request, int64_t conversation) {
  if (open_.empty()) turn_ = 0;
  has_failed_ = false;
  const int64_t id = request.id();
  const int samples = request.random_streams_size();
  router_.Add(id, samples, conversation);
  open_.emplace(id, Open{std::move(request), samples});
}

void EngineClock::Cancel(int64_t request) {
  open_.erase(request);
  const std::optional<int> index = router_.Remove(request);
  if (!index) return;
  Replica& replica = replicas_[*index];
  if (std::erase_if(replica.unsent, [&](const auto& one) { return one.id() == request; }) == 0)
    replica.next.add_abort(request);
}

void EngineClock::Inject(const Drills& drills) {
  for (Replica& replica : replicas_) replica.next.mutable_drills()->MergeFrom(drills);
}

bool EngineClock::has_calls() const {
  return std::ranges::any_of(lanes_, [](const Lane& lane) { return !lane.calls.empty(); });
}

void EngineClock::Advance(bool in_order) {
  while (true) {
    for (const auto& [request, replica] : router_.Assign())
      replicas_[replica].unsent.push_back(std::move(open_.at(request).request));
    for (Lane& lane : lanes_) {
      while (lane.calls.size() < kCallsInFlight && HasWork(lane)) SendCall(lane);
    }
    Lane* const lane = NextToHandle(in_order && router_.has_backlog());
    if (lane == nullptr) return;
    HandleOldestCall(*lane);
  }
}

bool EngineClock::HasWork(const Lane& lane) const {
  for (int index = lane.first_replica; index < lane.first_replica + lane_replicas_; ++index) {
    const wire::StepRequest& next = replicas_[index].next;
    if (router_.IsBusy(index) || !next.abort().empty() || !next.drills().empty()) return true;
  }
  return false;
}

std::shared_ptr<const wire::StepRequest> EngineClock::TakeStep(Replica& replica) const {
  const auto step = std::make_shared<wire::StepRequest>(std::exchange(replica.next, {}));
  step->set_max_passes(passes_per_call_);
  for (size_t bytes = 0; bytes < kFullCallBytes && !replica.unsent.empty();
       replica.unsent.pop_front()) {
    wire::GenerationRequest& request = replica.unsent.front();
    if (!request.sampling().stop_strings().empty() && !std::exchange(replica.has_token_texts, true))
      step->mutable_token_texts()->Add(token_texts_.begin(), token_texts_.end());
    bytes += request.ByteSizeLong();
    *step->add_add() = std::move(request);
  }
  return step;
}

void EngineClock::SendCall(Lane& lane) {
  std::vector<std::shared_ptr<const wire::StepRequest>> by_rank;
  for (int index = lane.first_replica; index < lane.first_replica + lane_replicas_; ++index)
    by_rank.insert(by_rank.end(), tp_, TakeStep(replicas_[index]));
  const auto call = std::make_shared<Call>(
      Call{actors_.ScatterFrom(lane.first_replica * tp_, builtin::Rollout::kStep, by_rank)});
  lane.calls.push_back(call);
  call->replies.OnReady([post = events_.post, weak = std::weak_ptr(call)] {
    post([weak] {
      if (const std::shared_ptr<Call> ready = weak.lock()) ready->is_ready = true;
    });
  });
}

EngineClock::Lane* EngineClock::NextToHandle(bool in_order) {
  for (size_t tried = 0; tried < lanes_.size(); ++tried) {
    const size_t index = (turn_ + tried) % lanes_.size();
    Lane& lane = lanes_[index];
    if (lane.calls.empty()) continue;
    if (lane.calls.front()->is_ready) {
      turn_ = index + 1;
      return &lane;
    }
    if (in_order) break;
  }
  return nullptr;
}

void EngineClock::HandleOldestCall(Lane& lane) {
  const auto replies = lane.calls.front()->replies.Get();
  lane.calls.pop_front();
  if (!replies.ok()) {
    // The calls that were queued behind a failed one tell nothing new.
    if (!std::exchange(has_failed_, true) && open_.empty()) events_.failed_unseen(replies.status());
    while (!open_.empty()) Fail(open_.begin()->first, replies.status());
    return;
  }
  for (const wire::StepReply& reply : *replies) events_.measured(reply.memory());
  for (int index = 0; index < lane_replicas_; ++index)
    HandleReply(lane.first_replica + index, (*replies)[int64_t{index} * tp_]);
}

void EngineClock::HandleReply(int replica, const wire::StepReply& reply) {
  router_.ReportWaiting(replica, reply.waiting());
  for (const wire::Completion& addition : reply.additions()) {
    if (open_.contains(addition.request())) events_.grown(addition);
  }
  for (const wire::Completion& completion : reply.completions()) {
    // The request is gone if it was cancelled while this call was under way.
    const auto open = open_.find(completion.request());
    if (open == open_.end()) continue;
    if (--open->second.unfinished == 0) open_.erase(open);
    router_.FinishSample(completion.request());
    events_.completed(completion, replica);
  }
  for (const wire::StepReply::Failure& failure : reply.failures()) {
    if (open_.contains(failure.request()))
      Fail(failure.request(), StatusOf(failure, replica * tp_));
  }
}

void EngineClock::Fail(int64_t request, const absl::Status& status) {
  Cancel(request);
  events_.failed(request, status);
}

}  // namespace rankherd
