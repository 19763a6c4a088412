// One of the user's reward functions, in a pool of processes.
#pragma once

#include <deque>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "rankherd/wire/reward.pb.h"
#include "runtime/python_process.h"

namespace rankherd {

// What one reward says of one response.
struct Grade {
  // NaN leaves the sample unscored. Absent where the reward does not apply to it, or has failed.
  std::optional<double> score = {};
  std::map<std::string, double> extras = {};
  std::optional<v1::Error> failure = {};
};

// Each process has a thread here, which gives it one call at a time, or several of an async
// function, and replaces it if it dies. A call's deadline starts when a process takes it. Methods
// are for one thread.
class PythonReward {
 public:
  // What the function's signature says.
  struct Form {
    // A function in TRL's form, or in verl's batch form, gets a whole group in one call.
    bool takes_groups = false;
    bool is_async = false;
    std::vector<std::string> columns_needed;
  };

  // Imports the function in every process. Whatever is wrong with it is INVALID_ARGUMENT.
  static absl::StatusOr<std::unique_ptr<PythonReward>> Start(const wire::RewardTerm& spec,
                                                             const wire::RewardConfig& config);
  ~PythonReward();

  Form form();

  // Returns at once. Once more than `tolerated` samples have failed, no further call is begun.
  void Begin(const std::shared_ptr<const wire::ScoreRequest>& request, int tolerated);
  // Begins no further call.
  void Abandon();
  // One for each response of that request. After too many failures, some are empty.
  std::vector<Grade> Finish();

 private:
  // Some of a group's responses, and the place of the first among all of the request.
  struct Call {
    std::shared_ptr<const wire::ScoreRequest> request;
    int group = 0;
    int first = 0;
    int count = 0;
    int place = 0;
  };
  struct Host {
    PythonProcess process;
    Form form;
  };

  PythonReward(wire::RewardTerm spec, wire::RewardConfig config)
      : spec_(std::move(spec)), config_(std::move(config)) {}

  void Serve();
  // Waits for calls, which are all of one request. Returns none once this is closed.
  std::vector<Call> NextCalls();
  absl::StatusOr<Host> Import() const;
  // Returns the grades of all the calls, in order.
  std::vector<Grade> Run(absl::StatusOr<Host>& host, const std::vector<Call>& calls) const;
  v1::Error Failure(const Call& call, int response, const absl::Status& cause,
                    std::string_view traceback) const;

  const wire::RewardTerm spec_;
  const wire::RewardConfig config_;

  absl::Mutex mutex_;
  int imported_ ABSL_GUARDED_BY(mutex_) = 0;
  absl::Status import_failure_ ABSL_GUARDED_BY(mutex_);
  Form form_ ABSL_GUARDED_BY(mutex_);
  bool closed_ ABSL_GUARDED_BY(mutex_) = false;
  std::deque<Call> queue_ ABSL_GUARDED_BY(mutex_);
  int calls_at_once_ ABSL_GUARDED_BY(mutex_) = 1;
  // Queued or running.
  int open_calls_ ABSL_GUARDED_BY(mutex_) = 0;
  int tolerated_ ABSL_GUARDED_BY(mutex_) = 0;
  std::vector<Grade> grades_ ABSL_GUARDED_BY(mutex_);

  std::vector<std::jthread> threads_;
};

}  // namespace rankherd
