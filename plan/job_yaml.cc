#include "plan/job_yaml.h"

#include <array>
#include <charconv>
#include <map>

#include "absl/strings/match.h"
#include "absl/time/time.h"
#include "google/protobuf/util/time_util.h"
#include "plan/job_schema.h"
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

void EmitFreeValue(YAML::Emitter& out, const pb::Value& value);

void EmitStruct(YAML::Emitter& out, const pb::Struct& map) {
  out << YAML::Flow << YAML::BeginMap;
  for (const auto& [key, value] :
       std::map<std::string, pb::Value>(map.fields().begin(), map.fields().end())) {
    out << key;
    EmitFreeValue(out, value);
  }
  out << YAML::EndMap;
}

void EmitFreeValue(YAML::Emitter& out, const pb::Value& value) {
  if (value.has_struct_value()) {
    EmitStruct(out, value.struct_value());
  } else if (value.has_list_value()) {
    out << YAML::BeginSeq;
    for (const pb::Value& item : value.list_value().values()) EmitFreeValue(out, item);
    out << YAML::EndSeq;
  } else if (value.has_string_value()) {
    out << YAML::DoubleQuoted << value.string_value();
  } else if (value.has_number_value()) {
    out << ShortestDecimal(value.number_value());
  } else if (value.has_bool_value()) {
    out << value.bool_value();
  } else {
    out << YAML::Null;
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
  // Neither empty text nor an empty list of maps can be read back.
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
  } else if (const auto* map = pb::DynamicCastMessage<pb::Struct>(&message)) {
    EmitStruct(out, *map);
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
