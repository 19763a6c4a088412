// This file formats errors and stack traces as text for the terminal.
#pragma once

#include <string>

#include "rankherd/wire/control.pb.h"

namespace rankherd {

// Returns a summary of `error` in at most 25 lines. If `explain_with` is not empty, the last line
// suggests `rankherd explain` with that job or folder.
std::string RenderError(const v1::Error& error, std::string_view explain_with);

// Returns `error` in full, with all of its evidence.
std::string ExplainError(const v1::Error& error);

// Returns the stacks of a job's processes. Processes in identical states are grouped and shown
// once.
std::string RenderStacks(const wire::Stacks& stacks);

}  // namespace rankherd
