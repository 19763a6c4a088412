#include "common/python.h"

#include "absl/time/clock.h"
#include "common/process.h"
#include "common/status.h"
#include "rankherd/progress.h"

namespace rankherd {

absl::StatusOr<PythonProcess> PythonProcess::StartHelper(OnProgress on_progress) {
  return Start("helper.py", "-BEsu", std::move(on_progress));
}

absl::StatusOr<PythonProcess> PythonProcess::StartRewardHost() {
  return Start("reward_host.py", "-Bu", [](const std::string&) {});
}

absl::StatusOr<PythonProcess> PythonProcess::Start(std::string_view script, const char* flags,
                                                   OnProgress on_progress) {
  const fs::path path = ProgramFolder().parent_path() / "share/rankherd/python" / script;
  RH_ASSIGN(auto ends, SocketLink::Pair());
  RH_ASSIGN(auto child, Subprocess::Start({.argv = {RANKHERD_PYTHON, flags, path.string()},
                                           .link_fd = ends.second.get()}));
  return PythonProcess(std::move(ends.first), std::move(child), std::move(on_progress));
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
    return absl::InternalError(reply.value("raised", ""));
  }
}

absl::StatusOr<nlohmann::json> PythonProcess::Receive(absl::Duration timeout) {
  const absl::StatusOr<std::string> message = link_.Receive(timeout);
  if (!message.ok()) {
    child_->Signal(SIGKILL);
    const ExitStatus exit = child_->Wait();
    if (absl::IsDeadlineExceeded(message.status())) return message.status();
    if (exit.signal == SIGKILL && oom_.HasRisen()) {
      return absl::ResourceExhaustedError(
          "the Python process was killed by the kernel for lack of memory");
    }
    return absl::InternalError(absl::StrCat("the Python process ", exit.Describe()));
  }
  auto reply = nlohmann::json::parse(*message, nullptr, /*allow_exceptions=*/false);
  if (!reply.is_object()) return absl::InternalError("the Python process sent unreadable JSON");
  return reply;
}

}  // namespace rankherd
