// The commands, apart from how their arguments are spelt. Each returns its exit status.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "cli/endpoint.h"

namespace rankherd {

enum class ExitCode : uint8_t {
  kDone = 0,
  kFailed = 1,
  kInvalid = 2,
  kResumable = 75,
  kInterrupted = 130
};

struct JobArguments {
  std::string file;
  std::vector<std::string> overrides;
  // Empty: a new folder under runs/.
  std::string out;
  bool resume = false;
  // 0: the newest checkpoint.
  int resume_from = 0;
  std::vector<std::string> drills;
  bool keep_alive = false;
};

struct ListenArguments {
  std::string listen;
  // Empty: none.
  std::string dashboard;
  // Files. Both are empty without TLS.
  std::string tls_certificate = {};
  std::string tls_key = {};
  bool insecure = false;
};

struct ControllerArguments {
  // Empty for its default.
  std::string state;
  // It ends with the command that started it. So it stores nothing, and uses TLS only for its
  // dashboard.
  bool local = false;
  bool new_token = false;
};

struct AgentArguments {
  // Each of these is empty for its default.
  std::string name;
  std::string address;
  std::string state;
  std::string logs;
  std::optional<int> slots;
  // Each is NAME=VALUE.
  std::vector<std::string> labels;
  int log_cap_mib = 64;
  int log_total_mib = 4096;
  int controller_timeout_seconds = 300;
  bool local = false;
  bool cpu = false;
  bool share_gpus = false;
  bool insecure = false;
};

// init_command.cc. An empty `folder` is the current one.
absl::StatusOr<ExitCode> InitCommand(const std::string& folder);

// job_commands.cc
absl::StatusOr<ExitCode> RunCommand(const JobArguments& job, const ListenArguments& listen,
                                    bool share_gpus);
absl::StatusOr<ExitCode> SubmitCommand(const Endpoint& endpoint, const JobArguments& job,
                                       bool wait);

// plan_command.cc. `gpu_gib` is the memory of each GPU.
absl::StatusOr<ExitCode> PlanCommand(const JobArguments& job, std::optional<double> gpu_gib,
                                     bool json);

// export_command.cc. `source` is a run folder or one of its checkpoints.
absl::StatusOr<ExitCode> ExportCommand(const std::string& source, const std::string& to);

// service_commands.cc
absl::StatusOr<ExitCode> ControllerCommand(const ListenArguments& listen,
                                           const ControllerArguments& controller);
absl::StatusOr<ExitCode> AgentCommand(const Endpoint& endpoint, const AgentArguments& agent);

// query_commands.cc
absl::StatusOr<ExitCode> StatusCommand(const Endpoint& endpoint, const std::string& job, bool json,
                                       bool watch);
absl::StatusOr<ExitCode> ExplainCommand(const Endpoint& endpoint, const std::string& job_or_folder,
                                        bool json);
absl::StatusOr<ExitCode> StacksCommand(const Endpoint& endpoint, const std::string& job);
absl::StatusOr<ExitCode> CancelCommand(const Endpoint& endpoint, const std::string& job, bool save);
absl::StatusOr<ExitCode> DrainCommand(const Endpoint& endpoint, const std::string& node, bool undo,
                                      bool wait);
absl::StatusOr<ExitCode> DashboardCommand(const Endpoint& endpoint, const std::string& job);

// logs_command.cc
absl::StatusOr<ExitCode> LogsCommand(const Endpoint& endpoint, const std::string& job,
                                     const std::string& actor, bool follow);

// doctor_command.cc. Unless a controller was `named`, it checks this machine.
absl::StatusOr<ExitCode> DoctorCommand(const Endpoint& endpoint, bool named);

}  // namespace rankherd
