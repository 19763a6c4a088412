// This file captures stack traces of a crash, of the last throw, and of the running main thread.
//
// A stack trace is text with one function on each line, and the innermost function first.
#pragma once

#include <cstdint>
#include <string>

namespace rankherd {

// Installs handlers that write the stack trace of a fatal signal to stderr and to the vitals page.
// It also takes over SIGURG, which MainThreadStack() uses. Call it on the main thread.
void InstallStackHandlers();

// Returns the main thread's current stack trace. Call it from another thread, and from only one at
// a time. It returns "" if the main thread does not handle a signal in time, as in an
// uninterruptible system call.
std::string MainThreadStack();

// Returns the process's resident memory (RSS), without allocating any.
int64_t ResidentBytes();

struct ThrowSite {
  std::string stack;
  // The process's resident memory (RSS) at the throw, before unwinding freed any of it.
  int64_t resident_bytes = 0;
};

// Returns where the last exception on this thread was thrown, whichever library threw it.
ThrowSite LastThrow();

}  // namespace rankherd
