// This file handles a job's free-form maps, such as a reward's `kwargs`, whose keys the user
// chooses.
#pragma once

#include <string>
#include <string_view>

#include "google/protobuf/message.h"

namespace rankherd {

// Returns the field that holds this key's map as JSON text, or null if the key has no such field.
const google::protobuf::FieldDescriptor* JsonFieldOf(const google::protobuf::FieldDescriptor& key);

// Returns the free-form map `key` of `section` as a JSON object. It keeps the job file's key order,
// and the difference between integers and floats, both of which a protobuf Struct loses.
std::string FreeFormJson(const google::protobuf::Message& section, std::string_view key);

}  // namespace rankherd
