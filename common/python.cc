#include "common/python.h"

#include <sys/mman.h>
#include <unistd.h>

#include "absl/strings/ascii.h"
#include "absl/time/clock.h"
#include "common/agent_link.h"
#include "common/observer_clock.h"
#include "common/process.h"
#include "common/status.h"
#include "rankherd/progress.h"

namespace rankherd {
namespace {

// A user's program may lie anywhere, so it goes by its agent's installation.
fs::path SharedFolder() {
  const AgentLink* link = AgentLink::Current();
  return (link != nullptr ? fs::path(link->assignment().installation())
                          : ProgramFolder().parent_path()) /
         "share/rankherd";
}

// The Python that has the helper's packages.
absl::StatusOr<std::string> OwnInterpreter() {
  const fs::path record = SharedFolder() / "interpreter";
  RH_ASSIGN(std::string path, ReadFile(record, 4096));
  absl::StripAsciiWhitespace(&path);
  if (access(path.c_str(), X_OK) == 0) return path;
  return absl::FailedPreconditionError(
      absl::StrCat("there is no Python at ", path, "; write the path of one to ", record.string()));
}

}  // namespace

absl::StatusOr<PythonProcess> PythonProcess::StartHelper(OnProgress on_progress) {
  RH_ASSIGN(const std::string python, OwnInterpreter());
  return Start({.argv = {python, "-BEsu"}}, "helper.py", std::move(on_progress));
}

absl::StatusOr<PythonProcess> PythonProcess::StartHost(std::string_view script,
                                                       const std::string& interpreter) {
  RH_ASSIGN(const std::string python, interpreter.empty() ? OwnInterpreter() : interpreter);
  return Start({.argv = {python, "-Bu"}, .own_group = true}, script, [](const std::string&) {});
}

absl::StatusOr<PythonProcess> PythonProcess::Start(Subprocess::Options options,
                                                   std::string_view script,
                                                   OnProgress on_progress) {
  const fs::path path = SharedFolder() / "python" / script;
  RH_ASSIGN(auto ends, SocketLink::Pair());
  Descriptor dump(memfd_create("rankherd-python-stack", MFD_CLOEXEC));
  if (dump.get() < 0) return absl::ErrnoToStatus(errno, "cannot create shared memory");
  options.argv.push_back(path.string());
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
    RH_ASSIGN(nlohmann::json reply, Receive(timeout));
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

absl::StatusOr<nlohmann::json> PythonProcess::Receive(absl::Duration timeout) {
  ObserverClock clock(absl::Now());
  absl::Duration stopped;
  const absl::StatusOr<std::string> message = link_.Receive([&] {
    const absl::Duration step = clock.Advance(absl::Now());
    stopped = child_->IsStopped() ? stopped + step : absl::ZeroDuration();
    if (stopped >= kStoppedGrace)
      return absl::AbortedError("the Python process is stopped by a signal");
    // Its own children may be holding its end of the link.
    if (child_->HasExited()) link_.Shutdown();
    timeout -= step;
    return timeout > absl::ZeroDuration()
               ? absl::OkStatus()
               : absl::DeadlineExceededError("the Python process did not answer in time");
  });
  if (!message.ok()) return Bury(message.status());
  auto reply = nlohmann::json::parse(*message, nullptr, /*allow_exceptions=*/false);
  if (!reply.is_object()) return absl::InternalError("the Python process sent unreadable JSON");
  return reply;
}

absl::Status PythonProcess::Bury(const absl::Status& cause) {
  if (absl::IsDeadlineExceeded(cause)) {
    child_->Signal(SIGUSR2);  // It prints its stack, and ends.
    for (int tries = 0; tries < 100 && !child_->HasExited(); ++tries)
      absl::SleepFor(absl::Milliseconds(10));
  }
  child_->Signal(SIGKILL);
  const ExitStatus exit = child_->Wait();
  traceback_.resize(16384);
  traceback_.resize(
      std::max<ssize_t>(0, pread(dump_.get(), traceback_.data(), traceback_.size(), 0)));
  if (!absl::IsUnavailable(cause)) return cause;
  if (exit.signal == SIGKILL && oom_.HasRisen()) {
    return absl::ResourceExhaustedError(
        "the Python process was killed by the kernel for lack of memory");
  }
  return absl::InternalError(absl::StrCat("the Python process ", exit.Describe()));
}

v1::Error::Kind PythonProcess::KindOf(const absl::Status& failure, v1::Error::Kind otherwise) {
  if (absl::IsResourceExhausted(failure)) return v1::Error::OUT_OF_MEMORY;
  return absl::IsAborted(failure) ? v1::Error::WORKER_FROZEN : otherwise;
}

}  // namespace rankherd
