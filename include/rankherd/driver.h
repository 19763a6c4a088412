// This file is the cluster API of a driver, which is the process that runs a job's algorithm.
#pragma once

#include <functional>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "rankherd/error.h"
#include "rankherd/gang.h"
#include "rankherd/v1/progress.pb.h"

namespace rankherd {

class ActorRegistry;

// GangOptions describes a gang of workers to start. Jobs are gang scheduled, so the job file must
// reserve all slots that the job's gangs will take. A slot is one GPU, or a share of a node's CPUs.
struct GangOptions {
  // The name of the gang, which must be unique in the job.
  std::string name;
  // The worker program, as an absolute path or as the name of a program in the agent's folder. If
  // this is empty, the gang runs the program that its `workers` entry in the job file names, or
  // otherwise the driver's own program.
  std::string program = {};
  // If this is not 0, the gang has this many workers, which take no slots and run on the driver's
  // node.
  int slotless_size = 0;
  // The name of the `workers` entry in the job file whose slots the gang takes. If this is empty,
  // the entry called `name` is used.
  std::string reservation = {};
  // The number of reserved slots to take, with one worker in each. If this is 0, the gang takes all
  // slots of the reservation that no other gang has.
  int slots = 0;
  // Overrides the job's recovery.max_restarts for faults of this gang's workers. If this is 0, any
  // such fault fails the job.
  std::optional<int> max_restarts = {};
  // If this is set, the workers of a gang with a `slotless_size` are dealt out to the job's nodes
  // in turn, starting with the driver's.
  bool spread = false;
};

// An Attempt describes one run of a job's driver. A job that allows restarts gets a new driver, and
// so a new attempt, after each fault from which it can recover.
struct Attempt {
  // The number of this attempt. The job's first driver has number 0.
  int number = 0;
  // The highest step in which the job has had a recoverable fault, or after which it has moved to
  // other slots. It is 0 if there is none.
  int faulted_step = 0;
  // The time at which the job started, by this machine's clock.
  absl::Time job_start;
  // The fault that ended the previous attempt.
  std::optional<v1::Error> last_error = {};
};

// A Job is the driver's handle to its running job. It is thread-safe. Do not derive from this
// class, because it will gain methods.
class Job {
 public:
  virtual const std::string& id() const = 0;

  // Returns the opaque argument that was submitted with the job. A job that was started from a job
  // file should read its settings through run.h or training.h instead.
  virtual const std::string& argument() const = 0;

  // Starts a gang's workers, and waits until all of them accept calls. The workers live as long as
  // the job. After a fault, Spawn() starts only the workers that were lost, and with
  // recovery.shrink the gang may come back smaller.
  virtual absl::StatusOr<Gang> Spawn(const GangOptions& options) = 0;

  // Returns the actors that this driver has created with this role, in any gang. It returns
  // NOT_FOUND if there are none, and FAILED_PRECONDITION if several gangs have the role.
  template <class Type>
  absl::StatusOr<ActorGroup<Type>> Find(const std::string& role) const {
    RH_ASSIGN(const Gang gang, GangOf(role));
    return gang.Find<Type>(role);
  }
  virtual absl::StatusOr<Gang> GangOf(std::string_view role) const = 0;

  // Asks the controller to create a collective group. Each member's rank in the group is its index
  // in `members`. Actors then join the group by name (see collective.h).
  absl::Status CreateGroup(std::string_view name, const std::vector<GroupMember>& members) {
    return CreateGroups({{std::string(name), members}});
  }
  // Creates any number of groups with one request. `groups` maps each name to its members.
  virtual absl::Status CreateGroups(
      const std::map<std::string, std::vector<GroupMember>>& groups) = 0;

  // Reports the current step and phase, which appear in `status` and in errors. Steps count from 1.
  virtual void SetPhase(int step, std::string_view phase) = 0;

  virtual void FinishStep(const v1::StepReport& report) = 0;

  // Shows a line of text to every user who is following the job's output.
  virtual void Say(std::string_view line) = 0;

  // Shows a line as Say() does, but a terminal overwrites it with the next line.
  virtual void ShowProgress(std::string_view line) = 0;

  // Shows in `status` that the job is waiting for `what`, a background task that has stalled. Call
  // it again with an empty string to clear the message.
  virtual void SetWaitingFor(std::string_view what) = 0;

  // Makes the controller append the job's later errors to this file, as JSON lines.
  virtual void RecordErrorsIn(std::string_view path) = 0;

  // Checks that every node of the job can read `path`. If some cannot, it returns an
  // INVALID_ARGUMENT error that names the path and those nodes.
  virtual absl::Status CheckVisible(std::string_view path) = 0;

  // Returns the name of the node that the driver runs on.
  virtual const std::string& node() const = 0;

  // Returns the path of a folder for the driver's temporary files, on the driver's node. The driver
  // must create the folder before using it. The folder is removed when the driver exits.
  virtual const std::string& scratch_folder() const = 0;

  // Returns whether the job has been asked to save its work and stop. Only a job that was submitted
  // with `saves_on_request` is ever asked. Any other job is cancelled instead.
  virtual bool stop_requested() const = 0;

  // Records that the driver has saved its work and is stopping early. If the driver then returns
  // OK, the job ends as CANCELLED instead of SUCCEEDED, and can be resumed.
  virtual void MarkResumable() = 0;

  virtual const Attempt& attempt() const = 0;

  // Reports that a restarted driver is ready to continue after `step`. `source` tells the user
  // where its state came from, as in "the checkpoint". If the driver does not call this, its first
  // FinishStep() reports the recovery.
  virtual void ReportRecovered(int step, std::string_view source) = 0;

  // Reports that a checkpoint was saved, which resets the count of restarts that max_restarts
  // limits. The count is also reset whenever the job finishes a step beyond its furthest so far.
  virtual void ReportCheckpoint() = 0;

 protected:
  ~Job() = default;
};

// Runs a driver, whose main() should return the result. The job succeeds if `run` returns OK, and
// fails if `run` returns an error or throws. If the error is an INVALID_ARGUMENT that the driver
// itself made, the job fails as INVALID_JOB.
int RunDriver(const std::function<absl::Status(Job&)>& run);

// Runs a program that serves as both a job's driver and its workers. It calls RunDriver() or
// RunWorker(), depending on which of the two this process was started as.
int RunProgram(const ActorRegistry& actors, const std::function<absl::Status(Job&)>& run);

}  // namespace rankherd
