// This is the main program of rankherd-conversation, which hosts the conversation actor.
#include "actors/conversation.h"
#include "rankherd/actor.h"
#include "worker/conversation/conversation_actor.h"

int main() {
  using rankherd::ConversationActor;
  using rankherd::builtin::Conversation;
  rankherd::ActorRegistry registry;
  // The actor watches its host itself, so a call may wait for the host's next message for ever.
  registry.Add<Conversation>(&ConversationActor::Create)
      .On(Conversation::kSend, &ConversationActor::Send)
      .OnDeferred(Conversation::kReceive, &ConversationActor::Receive, absl::InfiniteDuration());
  return rankherd::RunWorker(registry);
}
