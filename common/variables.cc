#include "common/variables.h"

#include "absl/strings/str_cat.h"
#include "common/os/process.h"
#include "common/text.h"
#include "nlohmann/json.hpp"
#include "re2/re2.h"

namespace rankherd {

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

std::string JsonWithSecrets(std::string_view json) {
  using Json = nlohmann::ordered_json;
  const auto fill_in = [](int /*depth*/, Json::parse_event_t event, Json& value) {
    if (event != Json::parse_event_t::value || !value.is_string()) return true;
    value = WithVariables(value.get<std::string>(), [](const std::string& variable) {
      return ValidUtf8(GetEnv(variable.c_str()).value_or(""));
    });
    return true;
  };
  return Json::parse(json, fill_in).dump();
}

}  // namespace rankherd
