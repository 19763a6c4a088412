// This file provides early-return macros for absl::Status, and functions for the structured error
// (v1::Error) that a status can carry.
//
// The error of a failed actor call names the actor at fault, and a driver may handle it:
//
//   const absl::StatusOr<Total> total = counters.Call(0, Counter::kAdd, request).Get();
//   if (const auto error = ErrorIn(total.status())) Avoid(error->culprits());
//
// An actor or a driver may also build a structured error itself, to choose the error's kind and to
// add evidence and a hint.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "rankherd/v1/error.pb.h"

// Returns from the enclosing function if `expression`, a Status or a StatusOr, is an error.
#define RH_TRY(expression)                                               \
  do {                                                                   \
    absl::Status rh_status = ::rankherd::internal::StatusOf(expression); \
    if (!rh_status.ok()) return rh_status;                               \
  } while (false)

// Assigns the value of a StatusOr to `target`, which may be a declaration, or returns its error.
#define RH_ASSIGN(target, expression) \
  RH_ASSIGN_AS(RH_JOIN(rh_result, __COUNTER__), target, expression)

// NOLINTBEGIN(bugprone-macro-parentheses): a declaration cannot stand in parentheses.
#define RH_ASSIGN_AS(result, target, expression)       \
  auto result = (expression);                          \
  if (!result.ok()) return std::move(result).status(); \
  target = *std::move(result)
// NOLINTEND(bugprone-macro-parentheses)
#define RH_JOIN(a, b) RH_JOIN_EXPANDED(a, b)
#define RH_JOIN_EXPANDED(a, b) a##b

namespace rankherd {
namespace internal {

inline absl::Status StatusOf(absl::Status status) { return status; }

template <class T>
absl::Status StatusOf(const absl::StatusOr<T>& result) {
  return result.status();
}

}  // namespace internal

// Returns an INVALID_ARGUMENT error, which means that the user's input is at fault. On this error a
// command exits with status 2, and a job fails as INVALID_JOB.
template <class... Parts>
absl::Status Invalid(const Parts&... parts) {
  return absl::InvalidArgumentError(absl::StrCat(parts...));
}

v1::Error MakeError(v1::Error::Kind kind, std::string_view summary, std::string_view hint = "");
void AddEvidence(v1::Error& error, const std::string& name, std::string_view text);
void AddEvidence(v1::Error& error, const std::string& name, double number);
void AddEvidence(v1::Error& error, const std::string& name, const std::vector<std::string>& lines);

// Returns a status that carries `error` as its payload.
absl::Status ToStatus(const v1::Error& error, absl::StatusCode code = absl::StatusCode::kInternal);
// Returns the structured error that `status` carries, if it has one.
std::optional<v1::Error> ErrorIn(const absl::Status& status);

}  // namespace rankherd
