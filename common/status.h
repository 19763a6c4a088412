// This file has the internal functions for statuses and errors. The public ones are in
// rankherd/error.h.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "rankherd/error.h"  // IWYU pragma: export
#include "rankherd/wire/calls.pb.h"

namespace rankherd {

// Returns a status with the same code, and with "CONTEXT: " before the message. Any structured
// error in `status` is dropped.
absl::Status Prefixed(std::string_view context, const absl::Status& status);

// Returns `failure` with `hint` added to the hint of its structured error.
absl::Status WithHint(const absl::Status& failure, std::string_view hint);

// Returns the nested object called `name` in the error's evidence, and adds it if it is missing.
google::protobuf::Struct& EvidenceObject(v1::Error& error, const std::string& name);
google::protobuf::Value ToValue(const std::vector<std::string>& lines);

// Names one actor as the culprit of `error`, and says in the summary in which method it failed.
void BlameActor(v1::Error& error, std::string_view role, int rank, std::string_view method);

// Returns a SILENT_CORRUPTION error. `tensor` is empty if the evidence points at no tensor.
v1::Error Corruption(std::string_view summary, std::string_view check, std::string_view tensor);

wire::Outcome ToOutcome(const absl::Status& status);
absl::Status FromOutcome(const wire::Outcome& outcome);

}  // namespace rankherd
