// This file formats the names of actors for messages to the user.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "absl/strings/str_cat.h"
#include "rankherd/v1/error.pb.h"

namespace rankherd {

// This is the role, and the gang, of the worker that runs episodes or answers OpenAI's API.
inline constexpr std::string_view kConversationRole = "conversation";
// This is the name of the driver's role and of its gang, which no worker may take.
inline constexpr std::string_view kDriverRole = "driver";

// Returns the actor's role and rank, as in "policy/3".
template <class Actor>
std::string LabelOf(const Actor& actor) {
  return absl::StrCat(actor.role(), "/", actor.rank());
}

// Returns a compact list such as "policy/0-2,5, reward/0". Roles appear in the order in which they
// first occur. A long list is cut short, and ends with a count such as "and 40 more".
std::string ListActors(const std::vector<v1::ActorRef>& actors);

// Returns ListActors() followed by the actors' nodes, as in "on n2", "on n2 and n3" or "on 7
// nodes".
std::string ListActorsAndNodes(const std::vector<v1::ActorRef>& actors);

}  // namespace rankherd
