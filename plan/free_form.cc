#include "plan/free_form.h"

#include "absl/strings/str_cat.h"
#include "common/process.h"
#include "common/text.h"
#include "nlohmann/json.hpp"
#include "rankherd/v1/job.pb.h"
#include "re2/re2.h"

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

std::string FreeFormJsonWithSecrets(const google::protobuf::Message& section,
                                    std::string_view key) {
  using Json = nlohmann::ordered_json;
  const auto fill_in = [](int /*depth*/, Json::parse_event_t event, Json& value) {
    if (event != Json::parse_event_t::value || !value.is_string()) return true;
    value = WithVariables(value.get<std::string>(), [](const std::string& variable) {
      return ValidUtf8(GetEnv(variable.c_str()).value_or(""));
    });
    return true;
  };
  return Json::parse(FreeFormJson(section, key), fill_in).dump();
}

std::string ReferenceTo(std::string_view variable) { return absl::StrCat("${env:", variable, "}"); }

std::string WithVariables(std::string_view text,
                          absl::FunctionRef<std::string(const std::string&)> value_of) {
  static constexpr LazyRE2 kReference = {R"((?s)(.*?)\$\{env:(\w+)\})"};
  std::string filled;
  for (std::string before, variable; RE2::Consume(&text, *kReference, &before, &variable);)
    filled += before + value_of(variable);
  return filled.append(text);
}

std::vector<std::string> VariablesIn(std::string_view text) {
  std::vector<std::string> variables;
  WithVariables(text,
                [&](const std::string& variable) { return variables.emplace_back(variable); });
  return variables;
}

}  // namespace rankherd
