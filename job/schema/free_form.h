// The maps of a job whose keys are the user's own, such as a reward's `kwargs`.
#pragma once

#include <string>
#include <string_view>

#include "google/protobuf/message.h"

namespace rankherd {

// The field that holds this key's map as JSON, or null if the key is not free-form.
const google::protobuf::FieldDescriptor* JsonFieldOf(const google::protobuf::FieldDescriptor& key);

// Returns the free-form `key` of `section` as a JSON object. Its keys are in the order in which the
// job file has them, and its whole numbers are told from floats.
std::string FreeFormJson(const google::protobuf::Message& section, std::string_view key);

}  // namespace rankherd
