#include "job/job_yaml.h"

#include <array>
#include <charconv>

#include "absl/strings/match.h"
#include "absl/time/time.h"
#include "common/text.h"
#include "google/protobuf/util/time_util.h"
#include "job/schema/free_form.h"
#include "job/schema/job_schema.h"
#include "nlohmann/json.hpp"
#include "yaml-cpp/yaml.h"

namespace rankherd {
namespace {

namespace pb = google::protobuf;

std::string ShortestDecimal(double number) {
  std::array<char, 32> buffer{};
  std::string text(buffer.data(), std::to_chars(buffer.begin(), buffer.end(), number).ptr);
  // YAML 1.1 parsers, PyYAML among them, take 1e-06 for a string.
  const size_t exponent = text.find('e');
  if (exponent != std::string::npos && !absl::StrContains(text, '.')) text.insert(exponent, ".0");
  return text;
}

void EmitFreeValue(YAML::Emitter& out, const nlohmann::ordered_json& value) {
  if (value.is_object()) {
    out << YAML::Flow << YAML::BeginMap;
    for (const auto& [key, item] : value.items()) {
      out << key;
      EmitFreeValue(out, item);
    }
    out << YAML::EndMap;
  } else if (value.is_array()) {
    out << YAML::BeginSeq;
    for (const nlohmann::ordered_json& item : value) EmitFreeValue(out, item);
    out << YAML::EndSeq;
  } else if (value.is_string()) {
    out << YAML::DoubleQuoted << value.get<std::string>();
  } else if (value.is_number_float()) {
    const std::string text = ShortestDecimal(value.get<double>());
    out << (absl::StrContains(text, '.') ? text : text + ".0");
  } else if (value.is_null()) {
    out << YAML::Null;
  } else {
    out << value.dump();
  }
}

void EmitMessage(YAML::Emitter& out, const pb::Message& message);

void EmitField(YAML::Emitter& out, const pb::Message& message, const pb::FieldDescriptor& field) {
  const pb::Reflection& reflection = *message.GetReflection();
  if (const pb::FieldDescriptor* rest = ContinuationOf(field);
      rest != nullptr && reflection.FieldSize(message, rest) > 0) {
    out << YAML::BeginSeq << YAML::DoubleQuoted << reflection.GetString(message, &field);
    for (const std::string& item : reflection.GetRepeatedFieldRef<std::string>(message, rest))
      out << YAML::DoubleQuoted << item;
    out << YAML::EndSeq;
    return;
  }
  // The job loader rejects an empty string and an empty list of maps, so both are written as null.
  if (field.is_repeated()
          ? field.message_type() != nullptr && reflection.FieldSize(message, &field) == 0
          : field.cpp_type() == pb::FieldDescriptor::CPPTYPE_STRING &&
                reflection.GetString(message, &field).empty()) {
    out << YAML::Null;
    return;
  }
  if (field.is_repeated()) {
    if (field.message_type() == nullptr) out << YAML::Flow;
    out << YAML::BeginSeq;
    for (int i = 0; i < reflection.FieldSize(message, &field); ++i) {
      if (field.cpp_type() == pb::FieldDescriptor::CPPTYPE_INT32) {
        out << reflection.GetRepeatedInt32(message, &field, i);
      } else if (field.cpp_type() == pb::FieldDescriptor::CPPTYPE_DOUBLE) {
        out << ShortestDecimal(reflection.GetRepeatedDouble(message, &field, i));
      } else if (field.message_type() == nullptr) {
        out << YAML::DoubleQuoted << reflection.GetRepeatedString(message, &field, i);
      } else {
        EmitMessage(out, reflection.GetRepeatedMessage(message, &field, i));
      }
    }
    out << YAML::EndSeq;
    return;
  }
  if (field.has_presence() && !reflection.HasField(message, &field)) {
    if (field.options().GetExtension(v1::key).or_auto()) {
      out << "auto";
    } else {
      out << YAML::Null;
    }
    return;
  }
  if (JsonFieldOf(field) != nullptr) {
    EmitFreeValue(out, nlohmann::ordered_json::parse(FreeFormJson(message, field.name())));
    return;
  }
  switch (field.cpp_type()) {
    case pb::FieldDescriptor::CPPTYPE_MESSAGE:
      EmitMessage(out, reflection.GetMessage(message, &field));
      break;
    case pb::FieldDescriptor::CPPTYPE_STRING:
      out << YAML::DoubleQuoted << reflection.GetString(message, &field);
      break;
    case pb::FieldDescriptor::CPPTYPE_BOOL:
      out << reflection.GetBool(message, &field);
      break;
    case pb::FieldDescriptor::CPPTYPE_INT32:
      out << reflection.GetInt32(message, &field);
      break;
    case pb::FieldDescriptor::CPPTYPE_INT64:
      out << reflection.GetInt64(message, &field);
      break;
    default:
      out << ShortestDecimal(reflection.GetDouble(message, &field));
  }
}

void EmitMessage(YAML::Emitter& out, const pb::Message& message) {
  if (const auto* duration = pb::DynamicCastMessage<pb::Duration>(&message)) {
    out << absl::FormatDuration(
        absl::Milliseconds(pb::util::TimeUtil::DurationToMilliseconds(*duration)));
  } else if (message.GetDescriptor() == pb::Struct::descriptor()) {
    // A Struct has no fixed key order. Parsing it as nlohmann::json sorts the keys, which makes the
    // output deterministic.
    EmitFreeValue(out, nlohmann::ordered_json(nlohmann::json::parse(ToJson(message))));
  } else {
    out << YAML::BeginMap;
    for (const pb::FieldDescriptor* field : KeysOf(*message.GetDescriptor())) {
      out << std::string(field->name());
      EmitField(out, message, *field);
    }
    out << YAML::EndMap;
  }
}

}  // namespace

std::string ToYaml(const v1::JobSpec& spec) {
  YAML::Emitter out;
  out.SetNullFormat(YAML::LowerNull);
  EmitMessage(out, spec);
  return std::string(out.c_str()) + "\n";
}

}  // namespace rankherd
