// This file gives access to the current process's executable, environment and stop signals.
#pragma once

#include <array>
#include <csignal>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>

#include "absl/time/time.h"

namespace rankherd {

std::filesystem::path ProgramPath();
// Returns the folder of the running executable. If the executable is one of rankherd's programs,
// the others are in the same folder.
std::filesystem::path ProgramFolder();

// Returns whether the caller runs on the process's main thread. It is async-signal-safe.
bool OnMainThread();

// Returns the value of an environment variable, or nullopt if it is unset or empty.
std::optional<std::string> GetEnv(const char* name);

// Raises the soft limit on open files, which is usually 1,024, to the hard limit. A process needs
// this if it keeps a connection to each node or worker.
void RaiseOpenFileLimit();

// Batch schedulers such as Slurm use these signals to warn a job that its time is nearly over.
inline constexpr std::array kWarningSignals = {SIGUSR1, SIGUSR2, SIGXCPU};

// Blocks kWarningSignals, SIGINT, SIGQUIT, SIGTERM and SIGHUP, so that AwaitStopSignal() can
// receive them. Call it before any thread is started.
void BlockStopSignals();

// Waits for a signal that BlockStopSignals() has blocked, and returns it, or 0 after `timeout`.
// Each of kWarningSignals is returned as SIGUSR1, and SIGQUIT is returned as SIGINT.
int AwaitStopSignal(absl::Duration timeout = absl::InfiniteDuration());

// The controller or the CLI may get SIGTERM at the same time as a job's processes. It then waits
// this long for one of them to report that the job is saving and stopping.
inline constexpr absl::Duration kWindDownReportWait = absl::Milliseconds(500);
// This is the longest that a process waits for a job to save and stop before it shuts down anyway.
inline constexpr absl::Duration kWindDownTimeout = absl::Minutes(15);

}  // namespace rankherd
