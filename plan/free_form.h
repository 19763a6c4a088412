// The maps of a job whose keys are the user's own, such as a reward's `kwargs`.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "absl/functional/function_ref.h"
#include "google/protobuf/message.h"

namespace rankherd {

// The field that holds this key's map as JSON, or null if the key is not free-form.
const google::protobuf::FieldDescriptor* JsonFieldOf(const google::protobuf::FieldDescriptor& key);

// Returns the free-form `key` of `section` as a JSON object. Its keys are in the order in which the
// job file has them, and its whole numbers are told from floats.
std::string FreeFormJson(const google::protobuf::Message& section, std::string_view key);

// Does the same in a process of the job, with the value of each secret in place of its reference.
std::string FreeFormJsonWithSecrets(const google::protobuf::Message& section, std::string_view key);

// Returns "${env:NAME}", which stands for the value of that variable.
std::string ReferenceTo(std::string_view variable);
// Returns the text with each such reference replaced.
std::string WithVariables(std::string_view text,
                          absl::FunctionRef<std::string(const std::string&)> value_of);
std::vector<std::string> VariablesIn(std::string_view text);

}  // namespace rankherd
