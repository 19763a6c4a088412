// EngineClock drives the rollout's engines: it sends each replica its requests, and keeps calling
// the replica for as long as it has any.
//
// The engines have no threads of their own, so a hang in one is diagnosed like that of any call,
// and tensor-parallel ranks see every request and every new weight at the same token.
#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <vector>

#include "actors/rollout.h"
#include "rankherd/gang.h"
#include "runtime/drill.h"
#include "sharding/mesh.h"
#include "training/roles/generation_router.h"

namespace rankherd {

// Use this class on one thread, and call Advance() after every other call of it.
class EngineClock {
 public:
  struct Events {
    std::function<void(const wire::Completion&, int replica)> completed;
    // This gets the new tokens of an unfinished sample that streams.
    std::function<void(const wire::Completion&)> grown;
    // This ends all unfinished samples of a request.
    std::function<void(int64_t request, const absl::Status&)> failed;
    // This gets the error of a call that ended when no request was left to fail with it.
    std::function<void(const absl::Status&)> failed_unseen;
    std::function<void(const wire::MemoryUse&)> measured;
    // This is called on any thread, and must have the function run on the clock's thread.
    std::function<void(std::function<void()>)> post;
  };

  EngineClock(ActorGroup<builtin::Rollout> actors, const Mesh& mesh, bool on_gpu, Events events);

  void Add(wire::GenerationRequest request, int64_t conversation);
  // Drops a request. It does nothing if the request has already ended.
  void Cancel(int64_t request);
  // Has the next call to each replica carry `drills`, and makes that call even if it has no work.
  void Inject(const Drills& drills);
  void SetTokenTexts(std::vector<std::string> texts) { token_texts_ = std::move(texts); }
  void ForgetConversations() { router_.ForgetConversations(); }

  // Handles the replies that have arrived, and makes the calls that are due. If `in_order` is set
  // and requests are waiting for room, the replicas' replies are handled strictly in turn. Which
  // replica gets a request, and in which call, then does not depend on timing.
  void Advance(bool in_order);

  bool has_calls() const;
  // Returns whether every request has ended, but some of the calls for them have yet to return.
  bool is_winding_down() const { return open_.empty() && has_calls(); }

 private:
  struct Call {
    Future<std::vector<wire::StepReply>> replies;
    bool is_ready = false;
  };
  // A Lane is a range of replicas that are always called together. It is one replica, except under
  // ZeRO 3, where every pass needs the weight shards of all replicas.
  struct Lane {
    int first_replica;
    std::deque<std::shared_ptr<Call>> calls = {};
  };
  struct Replica {
    // The requests to add, and everything else that the next call should carry.
    std::deque<wire::GenerationRequest> unsent;
    wire::StepRequest next;
    bool has_token_texts = false;
  };
  struct Open {
    // The request stays here until it has a replica.
    wire::GenerationRequest request;
    int unfinished;
  };

  bool HasWork(const Lane& lane) const;
  void SendCall(Lane& lane);
  std::shared_ptr<const wire::StepRequest> TakeStep(Replica& replica) const;
  // Returns the lane whose oldest call should be handled next, or null if none should be yet.
  Lane* NextToHandle(bool in_order);
  void HandleOldestCall(Lane& lane);
  void HandleReply(int replica, const wire::StepReply& reply);
  void Fail(int64_t request, const absl::Status& status);

  const ActorGroup<builtin::Rollout> actors_;
  const int tp_;
  const int lane_replicas_;
  const int passes_per_call_;
  const Events events_;
  GenerationRouter router_;
  std::vector<Replica> replicas_;
  std::vector<Lane> lanes_;
  // The lane whose turn it is when replies are handled in order.
  size_t turn_ = 0;
  std::map<int64_t, Open> open_;
  // Whether a call has failed since the latest request was added.
  bool has_failed_ = false;
  std::vector<std::string> token_texts_;
};

}  // namespace rankherd
