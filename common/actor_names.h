// Actors' names, as people read them.
#pragma once

#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "rankherd/v1/error.pb.h"

namespace rankherd {

// "policy/3".
template <class Actor>
std::string LabelOf(const Actor& actor) {
  return absl::StrCat(actor.role(), "/", actor.rank());
}

// "policy/0-2,5, reward/0". Roles keep their order, and a long list ends in "and 40 more".
std::string ListActors(const std::vector<v1::ActorRef>& actors);

// The same, and then "on n2", "on n2 and n3" or "on 7 nodes".
std::string ListActorsAndNodes(const std::vector<v1::ActorRef>& actors);

}  // namespace rankherd
