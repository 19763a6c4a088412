// This process's installation, its environment, and the signals that ask it to stop.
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
// The folder of the running executable, where rankherd's other programs are too if it is one of
// ours.
std::filesystem::path ProgramFolder();

// Async-signal-safe.
bool OnMainThread();

// Unset and empty are the same.
std::optional<std::string> GetEnv(const char* name);

// For a process with a connection to each node or worker. The usual soft limit is 1,024.
void RaiseOpenFileLimit();

// With these, schedulers warn a job that its time is nearly over.
inline constexpr std::array kWarningSignals = {SIGUSR1, SIGUSR2, SIGXCPU};

// Holds those, SIGINT, SIGQUIT, SIGTERM and SIGHUP for AwaitStopSignal(). Call before any thread is
// started.
void HoldStopSignals();

// Returns the held signal that came within `timeout`, or 0. Each warning counts as SIGUSR1, and
// SIGQUIT as SIGINT.
int AwaitStopSignal(absl::Duration timeout = absl::InfiniteDuration());

// For what serves a job, and may get SIGTERM together with its processes: the time in which one of
// them would have told of that.
inline constexpr absl::Duration kWindDownNews = absl::Milliseconds(500);
// A job that takes longer to save and stop is not waited for.
inline constexpr absl::Duration kWindDownPatience = absl::Minutes(15);

}  // namespace rankherd
