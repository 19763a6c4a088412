// PythonProcess runs a child Python process that answers JSON requests. The child's end of the
// protocol is in python/rankherd/_hosts/channel.py.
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

// This variable tells the processes of a job with a Python driver the job's `interpreter`.
inline constexpr const char* kJobInterpreterVariable = "RANKHERD_JOB_INTERPRETER";

// This class is not thread-safe. The child is killed when this object is destroyed, or when the
// thread that started it ends.
class PythonProcess {
 public:
  using OnProgress = std::function<void(const std::string&)>;

  // Starts the Python helper, which handles the Hugging Face Hub, tokenizers and data files. It
  // ignores the user's Python settings, such as PYTHONPATH. `copies` is the folder with the
  // snapshot of the job's input files (see python/rankherd/_hosts/pinned.py).
  static absl::StatusOr<PythonProcess> StartHelper(OnProgress on_progress,
                                                   const std::string& copies = "");

  // Starts the conversation host, which also ignores the user's Python settings. It answers no
  // Call(). One thread may Send() to it while another is in Receive().
  static absl::StatusOr<PythonProcess> StartConversationHost(const std::string& copies);
  absl::Status Send(std::string_view message) const { return link_.Send(message); }
  // Returns the child's next message. It fails, and kills the child, in the same way as Call().
  absl::StatusOr<std::string> Receive(absl::Duration timeout);
  // Makes Receive() fail, on whichever thread it runs.
  void Disconnect() const { link_.Shutdown(); }

  // Starts a script from python/ that runs the user's code or packages. If `interpreter` is empty,
  // rankherd's own interpreter is used. Any processes that the script starts are killed with it.
  static absl::StatusOr<PythonProcess> StartHost(std::string_view script,
                                                 const std::string& interpreter,
                                                 const std::string& copies = "");

  // Replaces this process by such a script, whose argument is the folder of rankherd's extension
  // modules. It returns only if it fails.
  static absl::Status BecomeHost(std::string_view script, const std::string& interpreter);

  // Replaces this process by a script from python/, which runs in rankherd's own interpreter and
  // ignores the user's Python settings. It returns only if it fails.
  static absl::Status BecomeCommand(std::string_view script, std::vector<std::string> arguments);

  // Sends a request to the child, and returns its result. The error is INVALID_ARGUMENT if the
  // child rejects the user's input, RESOURCE_EXHAUSTED if it runs out of memory, and INTERNAL if it
  // dies or raises any other exception.
  //
  // The child is killed if a signal keeps it stopped (ABORTED), or if it sends nothing for
  // `timeout` (DEADLINE_EXCEEDED). Time in which this process is suspended does not count.
  absl::StatusOr<nlohmann::json> Call(std::string_view operation, nlohmann::json arguments,
                                      absl::Duration timeout = absl::InfiniteDuration());

  // Returns false once the child has exited or has been killed.
  bool IsAlive() { return !child_->HasExited(); }

  // Returns whether the child died of a SIGKILL that came neither from this object nor from the OOM
  // killer. The call that the child was serving is not to blame for such a death.
  bool WasKilledByAnother() const { return killed_by_another_; }
  // Returns the stack trace of a child whose answer some thread is waiting for, or "" if there is
  // no such child. It may be called from any thread.
  static std::string StackOfAwaitedChild();
  // Returns the Python traceback of the last call's failure, or "" if there is none.
  const std::string& Traceback() const { return traceback_; }

  // Converts an exception, as channel.py describes it in JSON, to a status.
  static absl::Status FailureIn(const nlohmann::json& raised);

  // Returns the kind of error for a failed Call(): OUT_OF_MEMORY if the child ran out of memory,
  // WORKER_FROZEN if it was stopped by a signal, and `otherwise` for any other cause.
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

  absl::Status KillAndReap(const absl::Status& cause);

  SocketLink link_;
  // The in-memory file to which the child writes its stack trace on a fatal signal or SIGTERM.
  Descriptor dump_;
  std::unique_ptr<Subprocess> child_;
  OnProgress on_progress_;
  std::string traceback_;
  bool killed_by_another_ = false;
  OomWatch oom_{FindOomCounter()};
};

}  // namespace rankherd
