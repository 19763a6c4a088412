#include "common/status.h"

#include <string>

#include "absl/strings/cord.h"
#include "common/text.h"

namespace rankherd {
namespace {

constexpr std::string_view kErrorPayload = "type.googleapis.com/rankherd.v1.Error";

absl::Status WithError(absl::Status status, const v1::Error& error) {
  status.SetPayload(kErrorPayload, error.SerializeAsCord());
  return status;
}

}  // namespace

absl::Status Prefixed(std::string_view context, const absl::Status& status) {
  return {status.code(), absl::StrCat(context, ": ", status.message())};
}

v1::Error MakeError(v1::Error::Kind kind, std::string_view summary, std::string_view hint) {
  v1::Error error;
  error.set_kind(kind);
  error.set_summary(ValidUtf8(summary));
  error.set_hint(ValidUtf8(hint));
  error.mutable_evidence();  // This makes JSON output show empty evidence as {}.
  return error;
}

void AddEvidence(v1::Error& error, const std::string& name, std::string_view text) {
  (*error.mutable_evidence()->mutable_fields())[name].set_string_value(ValidUtf8(text));
}

void AddEvidence(v1::Error& error, const std::string& name, double number) {
  (*error.mutable_evidence()->mutable_fields())[name].set_number_value(number);
}

void AddEvidence(v1::Error& error, const std::string& name, const std::vector<std::string>& lines) {
  (*error.mutable_evidence()->mutable_fields())[name] = ToValue(lines);
}

google::protobuf::Struct& EvidenceObject(v1::Error& error, const std::string& name) {
  return *(*error.mutable_evidence()->mutable_fields())[name].mutable_struct_value();
}

google::protobuf::Value ToValue(const std::vector<std::string>& lines) {
  google::protobuf::Value value;
  google::protobuf::ListValue& list = *value.mutable_list_value();
  for (const std::string& line : lines) list.add_values()->set_string_value(ValidUtf8(line));
  return value;
}

absl::Status ToStatus(const v1::Error& error, absl::StatusCode code) {
  return WithError(absl::Status(code, error.summary()), error);
}

std::optional<v1::Error> ErrorIn(const absl::Status& status) {
  const auto payload = status.GetPayload(kErrorPayload);
  v1::Error error;
  if (!payload || !error.ParseFromString(std::string(*payload))) return std::nullopt;
  return error;
}

void BlameActor(v1::Error& error, std::string_view role, int rank, std::string_view method) {
  error.set_summary(absl::StrCat(role, "/", rank, " failed in ", method, ": ", error.summary()));
  AddEvidence(error, "method", method);
  v1::ActorRef& culprit = *error.add_culprits();
  culprit.set_role(role);
  culprit.set_rank(rank);
}

absl::Status WithHint(const absl::Status& failure, std::string_view hint) {
  v1::Error error =
      ErrorIn(failure).value_or(MakeError(v1::Error::ACTOR_EXCEPTION, failure.message()));
  error.set_hint(absl::StrCat(error.hint(), error.hint().empty() ? "" : " ", hint));
  return ToStatus(error, failure.code());
}

v1::Error Corruption(std::string_view summary, std::string_view check, std::string_view tensor) {
  v1::Error error = MakeError(
      v1::Error::SILENT_CORRUPTION, summary,
      "Test that node's memory and its device, for example with `dcgmi diag -r 3`. `rankherd drain "
      "NODE --move` takes jobs off it.");
  AddEvidence(error, "check", check);
  if (!tensor.empty()) AddEvidence(error, "tensor", tensor);
  return error;
}

wire::Outcome ToOutcome(const absl::Status& status) {
  wire::Outcome outcome;
  outcome.set_code(status.raw_code());
  outcome.set_message(ValidUtf8(status.message()));
  if (auto error = ErrorIn(status)) *outcome.mutable_error() = *std::move(error);
  return outcome;
}

absl::Status FromOutcome(const wire::Outcome& outcome) {
  absl::Status status(static_cast<absl::StatusCode>(outcome.code()), outcome.message());
  return outcome.has_error() ? WithError(std::move(status), outcome.error()) : status;
}

}  // namespace rankherd
