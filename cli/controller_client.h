// The CLI's calls to a controller.
#pragma once

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "rankherd/wire/control.pb.h"

namespace rankherd {

// Thread-safe. Every call has a deadline, and its error says which controller did not answer.
class ControllerClient {
 public:
  // Does not connect yet.
  static absl::StatusOr<ControllerClient> For(const std::string& address);

  absl::StatusOr<std::string> Submit(const wire::Submission& submission) const;
  absl::Status Cancel(const std::string& job) const;
  // An empty id asks for every job.
  absl::StatusOr<v1::ClusterStatus> Status(const std::string& job) const;
  absl::StatusOr<wire::JobUpdate> Watch(const std::string& job, int64_t next_note) const;
  // Empty at the end of the log.
  absl::StatusOr<wire::LogChunk> ReadLog(const std::string& job, const std::string& actor,
                                         int64_t offset) const;
  absl::StatusOr<wire::Stacks> ReadStacks(const std::string& job) const;

 private:
  struct Connection;

  explicit ControllerClient(std::shared_ptr<const Connection> connection)
      : connection_(std::move(connection)) {}

  std::shared_ptr<const Connection> connection_;
};

}  // namespace rankherd
