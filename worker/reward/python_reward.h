// PythonReward runs one of the user's reward functions in a pool of Python processes.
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

// A Grade is the result of one reward function on one response.
struct Grade {
  // A score of NaN leaves the sample unscored. The score is absent if the reward does not apply to
  // the sample, or if it failed.
  std::optional<double> score = {};
  std::map<std::string, double> extras = {};
  std::optional<v1::Error> failure = {};
};

// Each Python process is served by one thread, which sends it calls and restarts it if it dies. A
// process gets one call at a time, or several if the function is async. A call's timeout starts
// when a process takes the call. Call the public methods from only one thread.
class PythonReward {
 public:
  // Form describes how to call the function, as found from its signature.
  struct Form {
    // Whether one call gets all responses to a prompt, as in TRL's form and verl's batch form.
    bool takes_groups = false;
    bool is_async = false;
    std::vector<std::string> columns_needed;
  };

  // Starts the processes, and imports the function in each. Returns INVALID_ARGUMENT if the
  // function cannot be imported or used.
  static absl::StatusOr<std::unique_ptr<PythonReward>> Start(const wire::RewardTerm& spec,
                                                             const wire::RewardConfig& config);
  ~PythonReward();

  Form form();

  // Queues the calls for `request`, and returns at once. After more than `tolerated` samples have
  // failed, no further call is started.
  void Begin(const std::shared_ptr<const wire::ScoreRequest>& request, int tolerated);
  // Drops the calls that have not started.
  void Abandon();
  // Waits for the calls that Begin() queued, and returns one grade per response. The grades of
  // calls that were dropped are empty.
  std::vector<Grade> Finish();

 private:
  // A Call scores `count` responses of one prompt group, starting at `first`. `place` is the index
  // of that first response among all responses of the request.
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
  // Waits for queued calls, and returns some that belong to one request. Returns an empty list once
  // the pool is closed.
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
  // The number of calls that are queued or running.
  int open_calls_ ABSL_GUARDED_BY(mutex_) = 0;
  int tolerated_ ABSL_GUARDED_BY(mutex_) = 0;
  std::vector<Grade> grades_ ABSL_GUARDED_BY(mutex_);

  std::vector<std::jthread> threads_;
};

}  // namespace rankherd
