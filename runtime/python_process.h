// A child Python process that answers JSON requests; python/rankherd/_hosts/channel.py is its other
// end.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "common/os/oom_watch.h"
#include "common/os/socket_link.h"
#include "common/os/subprocess.h"
#include "nlohmann/json.hpp"
#include "rankherd/v1/error.pb.h"

namespace rankherd {

// Not thread-safe. The child ends with this object, or with the thread that started it.
class PythonProcess {
 public:
  using OnProgress = std::function<void(const std::string&)>;

  // The helper for the hub, tokenizers and data files. It ignores the user's Python settings.
  // `copies` is the folder of the job's pinned files, for python/rankherd/_hosts/pinned.py.
  static absl::StatusOr<PythonProcess> StartHelper(OnProgress on_progress,
                                                   const std::string& copies = "");

  // A script of python/ that runs the user's code or packages. An empty `interpreter` is our own.
  // The processes that it starts end with it.
  static absl::StatusOr<PythonProcess> StartHost(std::string_view script,
                                                 const std::string& interpreter,
                                                 const std::string& copies = "");

  // INVALID_ARGUMENT if the child refuses the user's input. RESOURCE_EXHAUSTED if it runs out of
  // memory, and INTERNAL if it dies or raises otherwise. It is killed if it stays stopped, which is
  // ABORTED, or after `timeout` without a word, DEADLINE_EXCEEDED. Time that this process spends
  // suspended does not count.
  absl::StatusOr<nlohmann::json> Call(std::string_view operation, nlohmann::json arguments,
                                      absl::Duration timeout = absl::InfiniteDuration());

  // False once it has died or was killed.
  bool IsAlive() { return !child_->HasExited(); }

  // Whether it has died of a SIGKILL that came neither from here nor from the kernel's lack of
  // memory. That says nothing about the call that it was serving.
  bool WasKilledByAnother() const { return killed_by_another_; }
  // Returns the stack of a child whose answer some thread is waiting for, if there is one. It may
  // be called from any thread.
  static std::string StackOfAwaitedChild();
  // Where the last call failed, if that is known.
  const std::string& Traceback() const { return traceback_; }

  // What channel.py's description of an exception stands for.
  static absl::Status FailureIn(const nlohmann::json& raised);

  // For the error of a failed call: `otherwise`, unless its cause has a kind of its own.
  static v1::Error::Kind KindOf(const absl::Status& failure, v1::Error::Kind otherwise);

 private:
  static absl::StatusOr<PythonProcess> Start(Subprocess::Options options, std::string_view script,
                                             const std::string& copies, OnProgress on_progress);

  PythonProcess(SocketLink link, Descriptor dump, std::unique_ptr<Subprocess> child,
                OnProgress on_progress)
      : link_(std::move(link)),
        dump_(std::move(dump)),
        child_(std::move(child)),
        on_progress_(std::move(on_progress)) {}

  absl::StatusOr<nlohmann::json> Receive(absl::Duration timeout);
  absl::Status Bury(const absl::Status& cause);

  SocketLink link_;
  // Where the child writes its stack on a fatal signal, SIGTERM included.
  Descriptor dump_;
  std::unique_ptr<Subprocess> child_;
  OnProgress on_progress_;
  std::string traceback_;
  bool killed_by_another_ = false;
  OomWatch oom_{FindOomCounter()};
};

}  // namespace rankherd
