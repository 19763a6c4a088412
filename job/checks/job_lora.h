// This file resolves a job's LoRA settings, which a PEFT folder may decide.
#pragma once

#include "job/schema/job_schema.h"

namespace rankherd {

// If `model` is a PEFT folder, it becomes policy.lora.adapter, and `model` becomes that adapter's
// base. Then fills in the keys of policy.lora that are unset.
absl::Status ResolveLora(BoundJob& job);

}  // namespace rankherd
