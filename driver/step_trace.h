// One step as every process of the job saw it, in the JSON format that Perfetto opens.
#pragma once

#include "common/file.h"
#include "driver/context.h"

namespace rankherd {

void BeginTrace(const GrpoContext& context);

// A file that cannot be written is only warned of.
absl::Status EndTrace(const GrpoContext& context, const fs::path& file);

}  // namespace rankherd
