// ActorHost owns a worker's actors, runs calls on them, and turns their failures into structured
// errors.
#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "rankherd/actor.h"
#include "runtime/agent_link.h"
#include "runtime/host/caller.h"
#include "runtime/host/deferred_calls.h"

namespace rankherd {

// Use this class only on the worker's main thread.
class ActorHost final : public ActorContext {
 public:
  ActorHost(const std::map<std::string, internal::ActorType>& types, AgentLink& link,
            std::shared_ptr<DeferredCalls> deferred)
      : types_(types), link_(link), deferred_(std::move(deferred)) {}

  // Runs one call, and sends any partial results and then the reply to `caller`, unless the method
  // defers its reply.
  void Run(const Envelope& call, const std::shared_ptr<Caller>& caller);

  // Sends the deferred replies that are ready.
  void SendDeferredReplies();

  // Destroys the actors for a recovery, and keeps what Actor::Bequeath() returns for their
  // successors.
  void Reset();

  int rank() const override { return link_.assignment().rank(); }
  int gang_size() const override { return link_.assignment().gang_size(); }
  const std::string& device() const override { return link_.assignment().device(); }
  absl::StatusOr<std::unique_ptr<Rendezvous>> JoinGroup(std::string_view name) override;
  Actor* FindColocated(std::string_view role) override;
  std::any inheritance() const override;
  void SendEarly(const google::protobuf::MessageLite& result) override;
  bool cancelled() const override { return caller_ != nullptr && caller_->HasCancelled(call_id_); }

 private:
  struct Hosted {
    const internal::ActorType* type = nullptr;
    std::unique_ptr<Actor> actor;
  };

  absl::StatusOr<std::string> Create(const Envelope& call);
  absl::StatusOr<std::string> Invoke(const Envelope& call);
  // Begins the call and returns true if its method defers its reply. Otherwise returns false.
  bool BeginDeferred(const Envelope& call, const std::shared_ptr<Caller>& caller);
  // Returns the reply to a call, and tells the controller of any error in it. A `fatal` error fails
  // the job whatever the driver does with it.
  Envelope Conclude(const wire::CallHeader& call, absl::StatusOr<std::string> result, bool fatal);
  absl::Status Attributed(const wire::CallHeader& call, const absl::Status& status) const;

  const std::map<std::string, internal::ActorType>& types_;
  AgentLink& link_;
  const std::shared_ptr<DeferredCalls> deferred_;
  std::map<std::string, Hosted, std::less<>> actors_;
  // The roles of the actors, in the order in which they were created.
  std::vector<std::string> roles_;
  // The value that each role's previous actor bequeathed. It is kept until the next one is created.
  std::map<std::string, std::any> bequests_;
  std::string being_created_;
  // The id and the caller of the call that is running.
  int64_t call_id_ = 0;
  Caller* caller_ = nullptr;
};

}  // namespace rankherd
