// The CLI's calls to a controller.
#pragma once

#include <memory>
#include <string>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "cli/console.h"
#include "cli/endpoint.h"
#include "rankherd/wire/control.pb.h"

namespace rankherd {

// Thread-safe. Every call has a deadline, and its error says which controller did not answer.
class ControllerClient {
 public:
  // Does not connect yet.
  static absl::StatusOr<ControllerClient> For(const Endpoint& endpoint);

  // If the controller goes away meanwhile, it is waited for a little. That makes no second job.
  absl::StatusOr<std::string> Submit(wire::Submission submission) const;
  absl::Status Cancel(const std::string& job, bool save = false) const;
  absl::Status Drain(const std::string& node, bool undo) const;
  // An empty id asks for every job.
  absl::StatusOr<v1::ClusterStatus> Status(const std::string& job) const;
  // Without actors and evidence.
  absl::StatusOr<v1::ClusterStatus> BriefStatus(const std::string& job = "") const;
  absl::StatusOr<wire::JobUpdate> Watch(const std::string& job, int64_t next_note) const;
  // Empty at the end of the log.
  absl::StatusOr<wire::LogChunk> ReadLog(const std::string& job, const std::string& actor,
                                         int64_t offset) const;
  absl::StatusOr<wire::Stacks> ReadStacks(const std::string& job) const;
  absl::StatusOr<wire::Inspections> InspectNodes(const wire::Inspects& inspects) const;
  absl::StatusOr<wire::ControllerFacts> Introduce() const;

  // A link that opens the dashboard signed in, at the job if one is given.
  absl::StatusOr<std::string> DashboardLink(const std::string& job) const;

 private:
  struct Connection;

  explicit ControllerClient(std::shared_ptr<const Connection> connection)
      : connection_(std::move(connection)) {}

  std::shared_ptr<const Connection> connection_;
};

// For a command that follows a controller which may be restarted or paused. Repeats `call` while
// that does not answer, for as long as agents would by default, unless it is told to `give_up`.
absl::Status OutlastAbsence(
    absl::FunctionRef<absl::Status()> call, Console& console,
    absl::FunctionRef<bool(const absl::Status&)> give_up = [](const absl::Status&) {
      return false;
    });

}  // namespace rankherd
