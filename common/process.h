// This process: its set-up, its installation, and the signals that ask it to stop.
#pragma once

#include <filesystem>
#include <optional>
#include <string>

#include "absl/time/time.h"

namespace rankherd {

// Call first in main. Sends logs to stderr, and prints a stack on a fatal signal.
void InitProcess();

// The folder of the running executable, where the other programs are too.
std::filesystem::path ProgramFolder();

// Unset and empty are the same.
std::optional<std::string> GetEnv(const char* name);

// Holds SIGINT, SIGTERM and SIGHUP for AwaitStopSignal(). Call before any thread is started.
void HoldStopSignals();

// Whether one of the held signals came within `timeout`.
bool AwaitStopSignal(absl::Duration timeout = absl::InfiniteDuration());

}  // namespace rankherd
