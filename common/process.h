// This process: its set-up, its installation, and the signals that ask it to stop.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <string_view>

#include "absl/time/time.h"

namespace rankherd {

// As in "0.1.0".
std::string_view Version();

// Call first in main. Sends logs to stderr, and prints a stack on a fatal signal.
void InitProcess();

// The folder of the running executable, where the other programs are too.
std::filesystem::path ProgramFolder();

// Async-signal-safe.
bool OnMainThread();

// Unset and empty are the same.
std::optional<std::string> GetEnv(const char* name);

// For a process with a connection to each node or worker. The usual soft limit is 1,024.
void RaiseOpenFileLimit();

// Holds SIGINT, SIGTERM and SIGHUP for AwaitStopSignal(). Call before any thread is started.
void HoldStopSignals();

// Whether one of the held signals came within `timeout`.
bool AwaitStopSignal(absl::Duration timeout = absl::InfiniteDuration());

}  // namespace rankherd
