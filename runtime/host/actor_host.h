// A worker's actors, and the boundary at which their failures become structured errors.
#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "rankherd/actor.h"
#include "runtime/agent_link.h"
#include "runtime/host/caller.h"

namespace rankherd {

// For the worker's main thread only.
class ActorHost final : public ActorContext {
 public:
  ActorHost(const std::map<std::string, internal::ActorType>& types, AgentLink& link)
      : types_(types), link_(link) {}

  // Runs one call. Its early results, and then its reply, go to `caller`.
  void Run(const Envelope& call, Caller& caller);

  // Destroys the actors, and keeps what they bequeath.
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
  absl::Status Attributed(const wire::CallHeader& call, const absl::Status& status) const;

  const std::map<std::string, internal::ActorType>& types_;
  AgentLink& link_;
  std::map<std::string, Hosted, std::less<>> actors_;
  // In the order of their making.
  std::vector<std::string> roles_;
  // By role, until its next actor has been made.
  std::map<std::string, std::any> bequests_;
  std::string being_created_;
  // Of the call under way.
  int64_t call_id_ = 0;
  Caller* caller_ = nullptr;
};

}  // namespace rankherd
