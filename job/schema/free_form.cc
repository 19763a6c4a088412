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
  // The JSON is absent if the key is unset, and in a job that controller database 1 has queued.
  return reflection.HasField(section, JsonFieldOf(map))
             ? reflection.GetString(section, JsonFieldOf(map))
             : ToJson(reflection.GetMessage(section, &map));
}

}  // namespace rankherd
