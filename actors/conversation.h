// This file declares the interface of the conversation actor, for its callers and its
// implementation.
#pragma once

#include <string_view>

#include "rankherd/method.h"
#include "rankherd/wire/conversation.pb.h"

namespace rankherd::builtin {

// The actor relays messages between a driver and the conversation host. The host outlives the
// driver, so that episodes and HTTP requests go on after a recovery.
struct Conversation {
  static constexpr std::string_view kType = "conversation";
  using Config = wire::ConversationConfig;

  static constexpr Method<Conversation, wire::HostMessages, wire::Nothing> kSend{"send"};
  // The reply is deferred until the host has a message. The driver keeps one such call open.
  //
  // While the call only waits, both sides count it as answered in their vitals. Otherwise it would
  // hide every hang, since the driver would always seem to wait for a busy worker. Instead, the
  // host sends empty messages for as long as its own work is all that the job waits for.
  static constexpr Method<Conversation, wire::Nothing, wire::HostMessages> kReceive{"converse"};
};

}  // namespace rankherd::builtin
