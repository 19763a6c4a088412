// What a driver, the process that holds a job's algorithm, can ask of the cluster.
#pragma once

#include <functional>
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

// A job is placed all at once, so the slots that its gangs take are reserved by its job file. A
// slot is a GPU, or on the CPU a share of a node.
struct GangOptions {
  // Unique in the job.
  std::string name;
  // An absolute path, or the name of a program beside the agent's own. Empty: the one that the job
  // file gives those `workers`, or else the driver's own.
  std::string program = {};
  // If not 0, so many workers, which take no slot and run beside the driver.
  int slotless_size = 0;
  // The job file's `workers` whose slots it takes. Empty: those called `name`.
  std::string reservation = {};
  // How many of them it takes, with one worker in each. 0: all that no other gang has.
  int slots = 0;
  // In place of recovery.max_restarts, for faults of its workers. With 0, one fails the job.
  std::optional<int> max_restarts = {};
};

// A job that was submitted with restarts gets a new driver after each fault that it can outlive.
struct Attempt {
  // 0 for its first driver.
  int number = 0;
  // The latest step in which it has had such a fault.
  int faulted_step = 0;
  // When the job started, by this machine's clock.
  absl::Time job_start;
  // The fault that ended the attempt before it.
  std::optional<v1::Error> last_error = {};
};

// Thread-safe. Not meant to be derived from: it will gain methods.
class Job {
 public:
  virtual const std::string& id() const = 0;

  // What was submitted with the job. For that of a job file, see run.h and training.h.
  virtual const std::string& argument() const = 0;

  // Starts a gang's workers and waits until all accept calls. They last as long as the job.
  // After a fault it starts those that were lost, and with recovery.shrink the gang may be smaller.
  virtual absl::StatusOr<Gang> Spawn(const GangOptions& options) = 0;

  // The actors that this driver has created under that name, in whichever gang. NOT_FOUND if there
  // are none, and an error also if several gangs have such.
  template <class Type>
  absl::StatusOr<ActorGroup<Type>> Find(const std::string& role) const {
    RH_ASSIGN(const Gang gang, GangOf(role));
    return gang.Find<Type>(role);
  }
  virtual absl::StatusOr<Gang> GangOf(std::string_view role) const = 0;

  // Has the controller build a collective group, whose ranks are the positions in `members`.
  // Actors then join it by name; see collective.h.
  virtual absl::Status CreateGroup(std::string_view name,
                                   const std::vector<GroupMember>& members) = 0;

  // Says what is under way, for status and errors. Steps count from 1.
  virtual void SetPhase(int step, std::string_view phase) = 0;

  virtual void FinishStep(const v1::StepReport& report) = 0;

  // Shows a line to whoever follows the job.
  virtual void Say(std::string_view line) = 0;

  // Like Say(), but a terminal replaces it with the next line.
  virtual void ShowProgress(std::string_view line) = 0;

  // Shows in `status` that something in the background stands still, until it is called with "".
  virtual void SetWaitingFor(std::string_view what) = 0;

  // From now on the controller appends the job's errors to this file, as JSON lines.
  virtual void RecordErrorsIn(std::string_view path) = 0;

  // INVALID_ARGUMENT, with the path and the nodes, unless every node of the job can read it.
  virtual absl::Status CheckVisible(std::string_view path) = 0;

  // The name of the node that the driver runs on.
  virtual const std::string& node() const = 0;

  // For files of the driver's own, on its node. It is not yet created, and ends with the driver.
  virtual const std::string& scratch_folder() const = 0;

  // Whether the job has been asked to save its work and stop. Only a job that was submitted as one
  // that does so is ever asked; any other is cancelled.
  virtual bool stop_requested() const = 0;

  // If the driver then returns OK, the job has not succeeded, but is CANCELLED and can be resumed.
  virtual void MarkResumable() = 0;

  virtual const Attempt& attempt() const = 0;

  // For any driver but the first, once it is ready to go on after `step`. `source` is where its
  // state came from, as in "the checkpoint". If it does not say so, its first finished step does.
  virtual void ReportRecovered(int step, std::string_view source) = 0;

  // Restarts are counted from here on anew, as they are after a step that is the furthest so far.
  virtual void ReportCheckpoint() = 0;

 protected:
  ~Job() = default;
};

// The whole of a driver's main(). The job succeeds if `run` returns OK, and fails if it returns an
// error or throws. An INVALID_ARGUMENT of its own makes that an INVALID_JOB.
int RunDriver(const std::function<absl::Status(Job&)>& run);

// The same for a program that is a job's workers too: RunDriver() or RunWorker(), as it was
// started.
int RunProgram(const ActorRegistry& actors, const std::function<absl::Status(Job&)>& run);

}  // namespace rankherd
