// The commands, apart from how their arguments are spelt. Each returns its exit status.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"

namespace rankherd {

enum class ExitCode : uint8_t { kDone = 0, kFailed = 1, kInvalid = 2, kInterrupted = 130 };

struct JobArguments {
  std::string file;
  std::vector<std::string> overrides;
  // Empty: a new folder under runs/.
  std::string out;
  bool resume = false;
  std::vector<std::string> drills;
  bool keep_alive = false;
};

struct ListenArguments {
  std::string listen;
  // Empty: none.
  std::string dashboard;
  bool insecure = false;
};

struct AgentArguments {
  // Each of these is empty for its default.
  std::string name;
  std::string address;
  std::string state;
  std::string logs;
  std::optional<int> slots;
  int log_cap_mib = 64;
  int controller_timeout_seconds = 300;
  bool cpu = false;
  bool share_gpus = false;
  bool insecure = false;
};

// job_commands.cc
absl::StatusOr<ExitCode> RunCommand(const JobArguments& job, const ListenArguments& listen,
                                    bool share_gpus);
absl::StatusOr<ExitCode> SubmitCommand(const std::string& controller, const JobArguments& job,
                                       bool wait);

// service_commands.cc
absl::StatusOr<ExitCode> ControllerCommand(const ListenArguments& listen, const std::string& state);
absl::StatusOr<ExitCode> AgentCommand(const std::string& controller, const AgentArguments& agent);

// query_commands.cc
absl::StatusOr<ExitCode> StatusCommand(const std::string& controller, const std::string& job,
                                       bool json);
absl::StatusOr<ExitCode> LogsCommand(const std::string& controller, const std::string& job,
                                     const std::string& actor, bool follow);
absl::StatusOr<ExitCode> ExplainCommand(const std::string& controller,
                                        const std::string& job_or_folder, bool json);
absl::StatusOr<ExitCode> StacksCommand(const std::string& controller, const std::string& job);
absl::StatusOr<ExitCode> CancelCommand(const std::string& controller, const std::string& job);

}  // namespace rankherd
