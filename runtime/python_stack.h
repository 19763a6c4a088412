// This file captures the Python stack traces of a process that runs Python, without the GIL.
//
// Python's faulthandler module writes a thread's stack from a signal handler on that thread, so
// this also works while a C extension holds the GIL.
#pragma once

#include <string>
#include <string_view>

#include "absl/functional/function_ref.h"

namespace rankherd {

// The process must register faulthandler for `signal`, with this file and with chaining.
struct PythonStackChannel {
  int signal;
  int file;
};

// Turns Python stack traces on. Frames from files under `own_folder` will be left out.
PythonStackChannel EnablePythonStacks(std::string own_folder);

// Makes PythonStacks() include the calling thread, besides the main thread.
void WatchPythonThread();

// Returns the stack traces of the process's Python threads, starting with the main thread's, or ""
// if the process runs no Python. Call it from one thread at a time.
std::string PythonStacks();

// Passes the calling thread's Python stack trace to `write`. It is async-signal-safe.
void WriteOwnPythonStack(absl::FunctionRef<void(std::string_view)> write);

// Passes each frame in the output of faulthandler to `write`, as a line of a stack trace.
void WritePythonFrames(std::string_view dump, absl::FunctionRef<void(std::string_view)> write);

}  // namespace rankherd
