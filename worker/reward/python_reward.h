// PythonReward runs one of the user's reward functions in a pool of Python processes.
#pragma once

#include <deque>
#include <functional>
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
  std::map<std::string, std::string> notes = {};
  std::optional<v1::Error> failure = {};
};

// Each Python process is served by one thread, which sends it calls and restarts it if it dies. A
// process gets one call at a time, or several if the function is async. A call's timeout starts
// when a process takes the call. Calls start in the order of their requests.
class PythonReward {
 public:
  // Form describes how to call the function, as found from its signature.
  struct Form {
    // Whether one call gets all responses to a prompt, as in TRL's form and verl's batch form.
    bool takes_groups = false;
    bool is_async = false;
    std::vector<std::string> columns_needed;
  };

  // A Listener follows the scoring of one request. Its functions run on the pool's threads.
  struct Listener {
    // This is called with 1 when a process takes one of the request's calls, and with -1 when that
    // call has ended.
    std::function<void(int)> count_running;
    // This is called once, with one grade for each response. If `gave_up` is true, too many calls
    // have failed, and the grades of the calls that had not ended are empty.
    std::function<void(std::vector<Grade>, bool gave_up)> done;
  };

  // Starts the processes, and imports the function in each. Returns INVALID_ARGUMENT if the
  // function cannot be imported or used.
  static absl::StatusOr<std::unique_ptr<PythonReward>> Start(const wire::RewardTerm& spec,
                                                             const wire::RewardConfig& config);
  ~PythonReward();

  Form form();

  // Returns a time within which every call that a process has taken is sure to end.
  absl::Duration longest_call() const;

  // Queues the calls for `request`, which must have a response, and returns at once. The pool gives
  // up on the request once more than `tolerated` of its responses have failed.
  void Score(std::shared_ptr<const wire::ScoreRequest> request, int tolerated, Listener listener);

 private:
  // The pool's mutex guards the last three fields of a Scoring.
  struct Scoring {
    const std::shared_ptr<const wire::ScoreRequest> request;
    const Listener listener;
    int tolerated = 0;
    // The number of calls that are queued or running, or 0 once the pool has given up.
    int open_calls = 0;
    std::vector<Grade> grades = {};
  };
  // A Call scores `count` responses of one prompt group, starting at `first`. `place` is the index
  // of that first response among all responses of the request.
  struct Call {
    const wire::ScoreRequest::PromptGroup& prompt() const {
      return scoring->request->groups(group);
    }

    std::shared_ptr<Scoring> scoring;
    int group = 0;
    int first = 0;
    int count = 0;
    int place = 0;
    bool is_retry = false;
    // The time at which a process took the call, by its thread's ObserverClock.
    absl::Time start = {};
  };
  // The calls that one process is running, by an id that is unique within its thread.
  using RunningCalls = std::map<int64_t, Call>;
  struct Host {
    PythonProcess process;
    Form form;
  };

  PythonReward(wire::RewardTerm spec, wire::RewardConfig config)
      : spec_(std::move(spec)), config_(std::move(config)) {}

  void Serve();
  // Returns the calls for a process that is already running `running` calls. If it is running none,
  // this waits for one. Returns nullopt once the pool is closed.
  std::optional<std::vector<Call>> NextCalls(size_t running);
  absl::StatusOr<Host> Import() const;
  // Sends the process the calls of `running` whose ids start at `first_new`, and ends the calls for
  // which it has results.
  absl::Status Exchange(Host& host, RunningCalls& running, int64_t first_new);
  // Ends all calls of a process that has failed, or queues them again if they are not to blame.
  void Abandon(const absl::StatusOr<Host>& host, const absl::Status& cause, RunningCalls& running);
  void Requeue(Call call);
  void End(const Call& call, std::vector<Grade> grades);
  Grade GradeIn(const nlohmann::json& result, const Call& call, int response) const;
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

  std::vector<std::jthread> threads_;
};

}  // namespace rankherd
