// This file lets a worker host actors that are written in Python. Its other half is
// python/rankherd/_runtime/worker.py.
#pragma once

#include "bindings/conversions.h"
#include "rankherd/actor.h"

namespace rankherd {

inline constexpr std::string_view kPythonActorType = "python";

struct BoundContext {
  ActorContext* context;
};

void BindWorker(nb::module_& module);

// Serves calls with `host`, which is a rankherd._runtime.worker.Host. Call it without the GIL.
int ServePythonActors(nb::handle host);

}  // namespace rankherd
