// Between settings and a JobSpec, by the defaults and limits that job.proto declares.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "common/status.h"
#include "job/settings.h"
#include "rankherd/v1/job.pb.h"

namespace rankherd {

struct BoundJob {
  // Where `key`, or else its nearest parent, was written.
  std::string OriginOf(std::string key) const;

  template <class... Parts>
  absl::Status InvalidKey(const std::string& key, const Parts&... parts) const {
    return Invalid(OriginOf(key), ": ", key, " ", parts...);
  }

  v1::JobSpec spec;
  // By dotted key, for what the user wrote. The empty key has the file.
  std::map<std::string, std::string> origins;
};

// The fields of a section that are keys.
std::vector<const google::protobuf::FieldDescriptor*> KeysOf(
    const google::protobuf::Descriptor& section);

// The field that has the rest of this key's list, or null.
const google::protobuf::FieldDescriptor* ContinuationOf(
    const google::protobuf::FieldDescriptor& key);

// Checks each key by itself, fills in defaults, and makes paths absolute.
absl::StatusOr<BoundJob> BindJob(const Setting& root);

}  // namespace rankherd
