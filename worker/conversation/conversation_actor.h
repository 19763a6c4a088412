// ConversationActor runs the conversation host, and relays its messages. actors/conversation.h has
// its contract.
#pragma once

#include <memory>

#include "rankherd/actor.h"
#include "rankherd/wire/conversation.pb.h"

namespace rankherd {

class ConversationActor final : public Actor {
 public:
  static absl::StatusOr<std::unique_ptr<ConversationActor>> Create(
      ActorContext& context, const wire::ConversationConfig& config);

  absl::StatusOr<wire::Nothing> Send(const wire::HostMessages& messages);
  void Receive(const wire::Nothing& nothing, const Responder<wire::HostMessages>& responder);

  std::any Bequeath() override;

 private:
  class Host;

  std::shared_ptr<Host> host_;
};

}  // namespace rankherd
