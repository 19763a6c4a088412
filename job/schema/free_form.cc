#include "job/schema/free_form.h"

#include "common/text.h"
#include "rankherd/v1/job.pb.h"

namespace rankherd {

const google::protobuf::FieldDescriptor* JsonFieldOf(const google::protobuf::FieldDescriptor& key) {
  return key.containing_type()->FindFieldByName(key.options().GetExtension(v1::key).json_in());
}

std::string FreeFormJson(const google::protobuf::Message& section, std::string_view key) {
  const google::protobuf::Reflection& reflection = *section.GetReflection();
  const google::protobuf::FieldDescriptor& map = *section.GetDescriptor()->FindFieldByName(key);
  // The JSON field is absent if the key is unset, or if the job was queued in a controller database
  // of version 1. The Struct is used then.
  return reflection.HasField(section, JsonFieldOf(map))
             ? reflection.GetString(section, JsonFieldOf(map))
             : ToJson(reflection.GetMessage(section, &map));
}

}  // namespace rankherd
