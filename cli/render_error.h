// Errors and stacks as text for people.
#pragma once

#include <string>

#include "rankherd/wire/control.pb.h"

namespace rankherd {

// At most 25 lines. `explain_with` is the job or folder that `rankherd explain` would take, if any.
std::string RenderError(const v1::Error& error, std::string_view explain_with);

// With all of its evidence.
std::string ExplainError(const v1::Error& error);

// Processes that are at the same place are shown once.
std::string RenderStacks(const wire::Stacks& stacks);

}  // namespace rankherd
