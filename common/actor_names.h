// Actors' names, as people read them.
#pragma once

#include <string>
#include <vector>

#include "rankherd/v1/error.pb.h"

namespace rankherd {

// "policy/3".
std::string LabelOf(const v1::ActorRef& actor);

// "policy/0-2,5, reward/0". Roles keep their order, and a long list ends in "and 40 more".
std::string ListActors(const std::vector<v1::ActorRef>& actors);

// The same, and then "on n2", "on n2 and n3" or "on 7 nodes".
std::string ListActorsAndNodes(const std::vector<v1::ActorRef>& actors);

}  // namespace rankherd
