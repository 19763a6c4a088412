// This file is a worker's main loop. gRPC threads queue calls, and the main thread runs them in
// order.
#pragma once

#include <map>
#include <string>

#include "rankherd/actor.h"

namespace rankherd {

// Works like RunWorker(). An actor's constructor may change the methods of its type in `types`.
int ServeActors(const std::map<std::string, internal::ActorType>& types);

}  // namespace rankherd
