// ControllerClient makes the CLI's RPCs to a controller.
#pragma once

#include <memory>
#include <string>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "cli/console.h"
#include "cli/endpoint.h"
#include "rankherd/wire/control.pb.h"

namespace rankherd {

// This class is thread-safe. Every call has a deadline, and if the controller does not answer, the
// error names its address.
class ControllerClient {
 public:
  // Creates a client. It does not connect until the first call.
  static absl::StatusOr<ControllerClient> For(const Endpoint& endpoint);

  // Submits a job and returns its id. If the controller does not answer, the call is retried for a
  // short time. An idempotency key keeps a retry from creating a second job.
  absl::StatusOr<std::string> Submit(wire::Submission submission) const;
  absl::Status Cancel(const std::string& job, bool save = false) const;
  absl::Status Drain(const wire::DrainRequest& request) const;
  // Returns the status of the nodes and of `job`. If `job` is empty, all jobs are listed.
  absl::StatusOr<v1::ClusterStatus> Status(const std::string& job) const;
  // Returns what Status() does, but without the jobs' actors and the evidence of their errors.
  absl::StatusOr<v1::ClusterStatus> BriefStatus(const std::string& job = "") const;
  absl::StatusOr<wire::JobUpdate> Watch(const std::string& job, int64_t next_note) const;
  // Returns the next chunk of an actor's log from `offset` on. Its data is empty at the log's end.
  absl::StatusOr<wire::LogChunk> ReadLog(const std::string& job, const std::string& actor,
                                         int64_t offset) const;
  absl::StatusOr<wire::Stacks> ReadStacks(const std::string& job) const;
  absl::StatusOr<wire::Inspections> InspectNodes(const wire::Inspects& inspects) const;
  absl::StatusOr<wire::ControllerFacts> Introduce() const;

  // Returns a link that opens the dashboard already signed in, at the page of `job` if that is
  // given.
  absl::StatusOr<std::string> DashboardLink(const std::string& job) const;

 private:
  struct Connection;

  explicit ControllerClient(std::shared_ptr<const Connection> connection)
      : connection_(std::move(connection)) {}

  std::shared_ptr<const Connection> connection_;
};

// Repeats `call` while the controller does not answer, so that a command survives a controller that
// is restarted or paused. It stops after five minutes, which is the agents' default timeout, or
// when `give_up` returns true. Returns the status of the last call.
absl::Status RetryWhileUnavailable(
    absl::FunctionRef<absl::Status()> call, Console& console,
    absl::FunctionRef<bool(const absl::Status&)> give_up = [](const absl::Status&) {
      return false;
    });

}  // namespace rankherd
