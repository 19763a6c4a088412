// This file declares the CLI's commands, each of which returns its exit code. main.cc parses their
// arguments.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "cli/endpoint.h"
#include "common/rpc/tls.h"
#include "results/samples.h"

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
  // The run folder. If this is empty, a new job gets a new folder under runs/.
  std::string out;
  bool resume = false;
  // The step of the checkpoint to resume from, or 0 for the newest checkpoint.
  int resume_from = 0;
  std::vector<std::string> drills;
  bool keep_alive = false;
  bool evaluates = false;
};

struct ListenArguments {
  // Loads the certificate and its key. Returns nothing if TLS is off.
  absl::StatusOr<std::optional<TlsIdentity>> LoadIdentity() const;

  std::string listen;
  // The dashboard's HOST:PORT. If this is empty, no dashboard is served.
  std::string dashboard;
  // The paths of the TLS certificate and its private key. Both are empty if TLS is off.
  std::string tls_certificate = {};
  std::string tls_key = {};
  bool insecure = false;
};

struct ControllerArguments {
  // The controller's state folder. If this is empty, the default folder is used.
  std::string state;
  // This is true for a controller that ends with the command that started it, such as `rankherd
  // run`. Such a controller persists no state, and uses TLS only for its dashboard.
  bool local = false;
  bool new_token = false;
};

struct AgentArguments {
  // An empty `name`, `address`, `state` or `logs` selects that setting's default.
  std::string name;
  std::string address;
  std::string state;
  std::string logs;
  std::optional<int> slots;
  // The node's labels, each written as NAME=VALUE.
  std::vector<std::string> labels;
  int log_cap_mib = 64;
  int log_total_mib = 4096;
  int controller_timeout_seconds = 300;
  bool local = false;
  bool cpu = false;
  bool share_gpus = false;
  bool insecure = false;
};

// Writes a starter job into `folder`, or into the current folder if `folder` is empty.
absl::StatusOr<ExitCode> InitCommand(const std::string& folder);

// `run` trains on this machine, `eval` only validates there, and `submit` sends the job to a
// cluster. See job_commands.cc.
absl::StatusOr<ExitCode> EvalCommand(JobArguments arguments, const ListenArguments& listen,
                                     bool share_gpus);
absl::StatusOr<ExitCode> RunCommand(const JobArguments& job, const ListenArguments& listen,
                                    bool share_gpus);
absl::StatusOr<ExitCode> SubmitCommand(const Endpoint& endpoint, const JobArguments& job,
                                       bool wait);

// Prints a job's layout and estimated memory use. `gpu_gib` is the memory of each GPU.
absl::StatusOr<ExitCode> PlanCommand(const JobArguments& job, std::optional<double> gpu_gib,
                                     bool json);

struct ExportArguments {
  std::string to;
  std::string dtype = "fp32";
  // The folder of the model that the run started from, if it is no longer where the run found it.
  std::string base;
  bool adapter = false;
  // If this is set, the export is reported on the standard error instead of the standard output.
  bool is_incidental = false;
};

// Exports a checkpoint as a Hugging Face folder. `source` is a checkpoint, or a run folder whose
// newest undamaged checkpoint is used.
absl::StatusOr<ExitCode> ExportCommand(const std::string& source, const ExportArguments& arguments);

struct ServeArguments {
  // A model's folder or hub name, an adapter, a run folder or a checkpoint.
  std::string source;
  std::vector<std::string> overrides;
  bool share_gpus = false;
};

// `serve` answers OpenAI's API until it is stopped, and `chat` talks to such a server in the
// terminal. See serve_commands.cc.
absl::StatusOr<ExitCode> ServeCommand(const ServeArguments& arguments,
                                      const ListenArguments& listen);
absl::StatusOr<ExitCode> ChatCommand(const ServeArguments& arguments);

// These two commands run a cluster's long-lived processes. See service_commands.cc.
absl::StatusOr<ExitCode> ControllerCommand(const ListenArguments& listen,
                                           const ControllerArguments& controller);
absl::StatusOr<ExitCode> AgentCommand(const Endpoint& endpoint, const AgentArguments& agent);

// These commands inspect or control existing jobs and nodes. See query_commands.cc.
absl::StatusOr<ExitCode> StatusCommand(const Endpoint& endpoint, const std::string& job, bool json,
                                       bool watch);
absl::StatusOr<ExitCode> ExplainCommand(const Endpoint& endpoint, const std::string& job_or_folder,
                                        bool json);
absl::StatusOr<ExitCode> StacksCommand(const Endpoint& endpoint, const std::string& job);
absl::StatusOr<ExitCode> CancelCommand(const Endpoint& endpoint, const std::string& job, bool save);
absl::StatusOr<ExitCode> DrainCommand(const Endpoint& endpoint, const std::string& node, bool undo,
                                      bool move, bool wait);
absl::StatusOr<ExitCode> DashboardCommand(const Endpoint& endpoint, const std::string& job);

// Prints the logs of a job's processes. `actor` selects a role or one rank, and if it is empty, all
// logs are printed. `last_lines` limits what is printed of each log as it is now.
absl::StatusOr<ExitCode> LogsCommand(const Endpoint& endpoint, const std::string& job,
                                     const std::string& actor, bool follow,
                                     std::optional<int> last_lines);

// These two commands read run folders. See result_commands.cc.
absl::StatusOr<ExitCode> SamplesCommand(const std::string& folder, SampleQuery query, bool json);
absl::StatusOr<ExitCode> FolderDashboardCommand(const std::vector<std::string>& folders,
                                                const ListenArguments& listen);

// Checks the cluster at `endpoint` if the user `named` a controller, and otherwise this machine.
absl::StatusOr<ExitCode> DoctorCommand(const Endpoint& endpoint, bool named);

}  // namespace rankherd
