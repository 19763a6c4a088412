#include "runtime/python_process.h"

#include <sys/mman.h>
#include <unistd.h>

#include "absl/base/no_destructor.h"
#include "absl/strings/ascii.h"
#include "absl/time/clock.h"
#include "common/observer_clock.h"
#include "common/os/process.h"
#include "common/status.h"
#include "rankherd/progress.h"
#include "runtime/agent_link.h"
#include "runtime/python_stack.h"

namespace rankherd {
namespace {

// Returns the installation's share/rankherd folder. A user's program may be anywhere on disk, so a
// supervised process uses its agent's installation.
fs::path SharedFolder() {
  const AgentLink* link = AgentLink::Current();
  return (link != nullptr ? fs::path(link->assignment().installation())
                          : ProgramFolder().parent_path()) /
         "share/rankherd";
}

// Returns the path of rankherd's own Python interpreter, which has the helper's packages. A wheel
// cannot record that path in a file, so its command sets a variable.
absl::StatusOr<std::string> OwnInterpreter() {
  if (const std::optional<std::string> given = GetEnv("RANKHERD_PYTHON")) return *given;
  const fs::path record = SharedFolder() / "interpreter";
  RH_ASSIGN(std::string path, ReadFile(record, 4096));
  absl::StripAsciiWhitespace(&path);
  if (access(path.c_str(), X_OK) == 0) return path;
  return absl::FailedPreconditionError(
      absl::StrCat("there is no Python at ", path, "; write the path of one to ", record.string()));
}

// AwaitedChildren lists the Python processes that are serving a call, each with the file to which
// it writes its stack trace.
struct AwaitedChildren {
  static AwaitedChildren& Get() {
    static absl::NoDestructor<AwaitedChildren> children;
    return *children;
  }

  absl::Mutex mutex;
  std::map<Subprocess*, int> dumps ABSL_GUARDED_BY(mutex);
};

// Returns the stack trace that a child has written to the file `dump`, and empties the file.
std::string TakeDump(int dump) {
  std::string text(16384, '\0');
  text.resize(std::max<ssize_t>(0, pread(dump, text.data(), text.size(), 0)));
  std::ignore = ftruncate(dump, 0);
  lseek(dump, 0, SEEK_SET);
  return text;
}

}  // namespace

std::string PythonProcess::StackOfAwaitedChild() {
  AwaitedChildren& awaited = AwaitedChildren::Get();
  const absl::MutexLock lock(awaited.mutex);
  if (awaited.dumps.empty()) return "";
  const auto [child, dump] = *awaited.dumps.begin();
  child->Signal(SIGURG);
  // The child gives no sign that the trace is complete, so wait until the file stops growing.
  off_t size = 0;
  for (int tries = 0; tries < 20; ++tries) {
    absl::SleepFor(absl::Milliseconds(10));
    const off_t before = std::exchange(size, lseek(dump, 0, SEEK_CUR));
    if (size > 0 && size == before) break;
  }
  std::string stack;
  WritePythonFrames(TakeDump(dump), [&](std::string_view part) { stack += part; });
  return stack;
}

absl::StatusOr<PythonProcess> PythonProcess::StartHelper(OnProgress on_progress,
                                                         const std::string& copies) {
  RH_ASSIGN(const std::string python, OwnInterpreter());
  return Start({.argv = {python, "-BEsu"}}, "helper.py", copies, std::move(on_progress));
}

absl::StatusOr<PythonProcess> PythonProcess::StartConversationHost(const std::string& copies) {
  RH_ASSIGN(const std::string python, OwnInterpreter());
  return Start({.argv = {python, "-BEsu"}, .own_group = true}, "conversation_host.py", copies,
               [](const std::string&) {});
}

absl::StatusOr<PythonProcess> PythonProcess::StartHost(std::string_view script,
                                                       const std::string& interpreter,
                                                       const std::string& copies) {
  RH_ASSIGN(const std::string python, interpreter.empty() ? OwnInterpreter() : interpreter);
  return Start({.argv = {python, "-Bu"}, .own_group = true}, script, copies,
               [](const std::string&) {});
}

absl::Status PythonProcess::BecomeHost(std::string_view script, const std::string& interpreter) {
  RH_ASSIGN(const std::string python, interpreter.empty() ? OwnInterpreter() : interpreter);
  // Stack traces leave out our own frames by their folder, so the path must have no links.
  const fs::path path = fs::weakly_canonical(SharedFolder() / "python" / script);
  const fs::path modules = SharedFolder().parent_path().parent_path() / "lib/rankherd/python";
  execl(python.c_str(), python.c_str(), "-Bu", path.c_str(), modules.c_str(), nullptr);
  return Invalid("interpreter: cannot start ", python, ": ",
                 std::generic_category().message(errno));
}

absl::Status PythonProcess::BecomeCommand(std::string_view script,
                                          std::vector<std::string> arguments) {
  RH_ASSIGN(const std::string python, OwnInterpreter());
  arguments.insert(arguments.begin(),
                   {python, "-BEs", (SharedFolder() / "python" / script).string()});
  std::vector<char*> argv(arguments.size() + 1);
  std::ranges::transform(arguments, argv.begin(), [](std::string& word) { return word.data(); });
  execv(python.c_str(), argv.data());
  return absl::ErrnoToStatus(errno, "cannot start " + python);
}

absl::StatusOr<PythonProcess> PythonProcess::Start(Subprocess::Options options,
                                                   std::string_view script,
                                                   const std::string& copies,
                                                   OnProgress on_progress) {
  const fs::path path = SharedFolder() / "python" / script;
  RH_ASSIGN(auto ends, SocketLink::Pair());
  Descriptor dump(memfd_create("rankherd-python-stack", MFD_CLOEXEC));
  if (dump.get() < 0) return absl::ErrnoToStatus(errno, "cannot create shared memory");
  options.argv.push_back(path.string());
  options.env["RANKHERD_COPIES"] = copies;
  options.link_fd = ends.second.get();
  options.shared_fd = dump.get();
  RH_ASSIGN(auto child, Subprocess::Start(options));
  return PythonProcess(std::move(ends.first), std::move(dump), std::move(child),
                       std::move(on_progress));
}

absl::StatusOr<nlohmann::json> PythonProcess::Call(std::string_view operation,
                                                   nlohmann::json arguments,
                                                   absl::Duration timeout) {
  traceback_.clear();
  oom_.Update(absl::Now());
  const nlohmann::json request = {{"operation", operation}, {"arguments", std::move(arguments)}};
  const absl::Status sent =
      link_.Send(request.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace));
  if (!absl::IsUnavailable(sent)) RH_TRY(sent);  // Receive() says how a child died.
  while (true) {
    RH_ASSIGN(const std::string message, Receive(timeout));
    auto reply = nlohmann::json::parse(message, nullptr, /*allow_exceptions=*/false);
    if (!reply.is_object()) return absl::InternalError("the Python process sent unreadable JSON");
    if (reply.contains("result")) return std::move(reply["result"]);
    if (reply.contains("progress")) {
      ReportProgress();
      on_progress_(reply["progress"].get<std::string>());
      continue;
    }
    traceback_ = reply.value("traceback", "");
    if (reply.contains("refused")) return Invalid(reply["refused"].get<std::string>());
    return FailureIn(reply);
  }
}

absl::Status PythonProcess::FailureIn(const nlohmann::json& raised) {
  const std::string message = raised.value("raised", "");
  if (raised.value("out_of_memory", false)) return absl::ResourceExhaustedError(message);
  return raised.value("late", false) ? absl::DeadlineExceededError(message)
                                     : absl::InternalError(message);
}

absl::StatusOr<std::string> PythonProcess::Receive(absl::Duration timeout) {
  AwaitedChildren& awaited = AwaitedChildren::Get();
  {
    const absl::MutexLock lock(awaited.mutex);
    awaited.dumps[child_.get()] = dump_.get();
  }
  ObserverClock clock(absl::Now());
  absl::Duration stopped;
  absl::StatusOr<std::string> message = link_.Receive([&] {
    const absl::Duration step = clock.Advance(absl::Now());
    stopped = child_->IsStopped() ? stopped + step : absl::ZeroDuration();
    if (stopped >= kStoppedGrace)
      return absl::AbortedError("the Python process is stopped by a signal");
    // A dead child's own children may keep its end of the link open, so end the link here.
    if (child_->HasExited()) link_.Shutdown();
    timeout -= step;
    return timeout > absl::ZeroDuration()
               ? absl::OkStatus()
               : absl::DeadlineExceededError("the Python process did not answer in time");
  });
  {
    const absl::MutexLock lock(awaited.mutex);
    awaited.dumps.erase(child_.get());
  }
  if (!message.ok()) return KillAndReap(message.status());
  return message;
}

absl::Status PythonProcess::KillAndReap(const absl::Status& cause) {
  if (absl::IsDeadlineExceeded(cause)) {
    child_->Signal(SIGUSR2);  // The child writes its stack trace, and exits.
    for (int tries = 0; tries < 100 && !child_->HasExited(); ++tries)
      absl::SleepFor(absl::Milliseconds(10));
  }
  child_->Signal(SIGKILL);
  const ExitStatus exit = child_->Wait();
  traceback_ = TakeDump(dump_.get());
  if (!absl::IsUnavailable(cause)) return cause;
  if (exit.signal == SIGKILL && oom_.HasRisen()) {
    return absl::ResourceExhaustedError(
        "the Python process was killed by the kernel for lack of memory");
  }
  killed_by_another_ = exit.signal == SIGKILL;
  return absl::InternalError(absl::StrCat("the Python process ", exit.Describe()));
}

v1::Error::Kind PythonProcess::KindOf(const absl::Status& failure, v1::Error::Kind otherwise) {
  if (absl::IsResourceExhausted(failure)) return v1::Error::OUT_OF_MEMORY;
  return absl::IsAborted(failure) ? v1::Error::WORKER_FROZEN : otherwise;
}

}  // namespace rankherd
