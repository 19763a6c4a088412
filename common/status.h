// Early returns for absl::Status, and the structured error that a status can carry.
#pragma once

#include <optional>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "rankherd/v1/error.pb.h"
#include "rankherd/wire/control.pb.h"

// Returns from the enclosing function if `expression`, a Status or a StatusOr, is an error.
#define RH_TRY(expression)                                     \
  do {                                                         \
    absl::Status rh_status = ::rankherd::StatusOf(expression); \
    if (!rh_status.ok()) return rh_status;                     \
  } while (false)

// Assigns the value of a StatusOr to `target`, which may be a declaration, or returns its error.
#define RH_ASSIGN(target, expression) RH_ASSIGN_AS(RH_JOIN(rh_result, __LINE__), target, expression)

// NOLINTBEGIN(bugprone-macro-parentheses): a declaration cannot stand in parentheses.
#define RH_ASSIGN_AS(result, target, expression)       \
  auto result = (expression);                          \
  if (!result.ok()) return std::move(result).status(); \
  target = *std::move(result)
// NOLINTEND(bugprone-macro-parentheses)
#define RH_JOIN(a, b) RH_JOIN_EXPANDED(a, b)
#define RH_JOIN_EXPANDED(a, b) a##b

namespace rankherd {

inline absl::Status StatusOf(absl::Status status) { return status; }

template <class T>
absl::Status StatusOf(const absl::StatusOr<T>& result) {
  return result.status();
}

// The user's input is at fault. Commands exit 2 on it, and a job fails as INVALID_JOB.
template <class... Parts>
absl::Status Invalid(const Parts&... parts) {
  return absl::InvalidArgumentError(absl::StrCat(parts...));
}

// `status` with "context: " before its message.
absl::Status Prefixed(std::string_view context, const absl::Status& status);

v1::Error MakeError(v1::Error::Kind kind, std::string_view summary, std::string_view hint = "");
void AddEvidence(v1::Error& error, const std::string& name, std::string_view text);
void AddEvidence(v1::Error& error, const std::string& name, double number);
void AddEvidence(v1::Error& error, const std::string& name, const std::vector<std::string>& lines);
// The object of that name in the evidence, which is added if it is not there.
google::protobuf::Struct& EvidenceObject(v1::Error& error, const std::string& name);
google::protobuf::Value ToValue(const std::vector<std::string>& lines);

absl::Status ToStatus(const v1::Error& error, absl::StatusCode code = absl::StatusCode::kInternal);
std::optional<v1::Error> ErrorIn(const absl::Status& status);

wire::Outcome ToOutcome(const absl::Status& status);
absl::Status FromOutcome(const wire::Outcome& outcome);

}  // namespace rankherd
