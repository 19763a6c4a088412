// This file expands references to environment variables. A job's settings hold such a reference,
// written "${env:NAME}", in place of each secret.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "absl/functional/function_ref.h"

namespace rankherd {

// Returns "${env:NAME}" for the variable NAME.
std::string ReferenceTo(std::string_view variable);

// Returns `text` with each reference replaced by `value_of(NAME)`.
std::string WithVariables(std::string_view text,
                          absl::FunctionRef<std::string(const std::string&)> value_of);

// Returns the names of the variables that the text refers to.
std::vector<std::string> VariablesIn(std::string_view text);

// Returns the JSON with each reference in its strings replaced from this process's environment.
std::string JsonWithSecrets(std::string_view json);

}  // namespace rankherd
