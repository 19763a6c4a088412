// This file gives LoRA adapters their first values.
#pragma once

#include "absl/status/status.h"
#include "rankherd/wire/trained_model.pb.h"
#include "worker/memory/weights.h"

namespace rankherd {

// Fills the adapters that this rank holds, from the PEFT folder that `start` names. Without a
// folder, A is random as in PEFT, and B is zero, so the model starts out unchanged. The values do
// not depend on the layout.
absl::Status InitializeAdapters(const Weights& weights, const wire::AdapterStart& start);

}  // namespace rankherd
