// This file converts parsed settings to a JobSpec, with the defaults and limits that job.proto
// declares.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "common/status.h"
#include "job/settings.h"
#include "rankherd/v1/job.pb.h"

namespace rankherd {

// A BoundJob is a JobSpec that knows where each key was written, so that errors can point there.
struct BoundJob {
  // Returns where `key` was written, or where its nearest parent was if the user omitted it.
  std::string OriginOf(std::string key) const;

  template <class... Parts>
  absl::Status InvalidKey(const std::string& key, const Parts&... parts) const {
    return Invalid(OriginOf(key), ": ", key, " ", parts...);
  }

  v1::JobSpec spec;
  // The origin of each dotted key that the user wrote. The empty key maps to the job file.
  std::map<std::string, std::string> origins;
};

// Returns the fields of `section` that a user can write as job keys. Fields that only store part of
// another key's value are left out.
std::vector<const google::protobuf::FieldDescriptor*> KeysOf(
    const google::protobuf::Descriptor& section);

// If `key` takes either one value or a list, returns the field that holds the items after the
// first. Otherwise returns null.
const google::protobuf::FieldDescriptor* ContinuationOf(
    const google::protobuf::FieldDescriptor& key);

// Validates each key on its own, fills in defaults, and makes paths absolute. It does not check how
// keys combine.
absl::StatusOr<BoundJob> BindJob(const Setting& root);

}  // namespace rankherd
