// What rankherd's own code does with statuses and errors, beyond rankherd/error.h.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "rankherd/error.h"  // IWYU pragma: export
#include "rankherd/wire/calls.pb.h"

namespace rankherd {

// `status` with "context: " before its message.
absl::Status Prefixed(std::string_view context, const absl::Status& status);

// The object of that name in the evidence, which is added if it is not there.
google::protobuf::Struct& EvidenceObject(v1::Error& error, const std::string& name);
google::protobuf::Value ToValue(const std::vector<std::string>& lines);

wire::Outcome ToOutcome(const absl::Status& status);
absl::Status FromOutcome(const wire::Outcome& outcome);

}  // namespace rankherd
