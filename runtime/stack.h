// This process's stacks: of a crash, of the last throw, and of the main thread as it runs.
//
// A stack is text, with one function on each line and the innermost first.
#pragma once

#include <cstdint>
#include <string>

namespace rankherd {

// Call on the main thread. From then on a fatal signal leaves its stack on stderr and in the
// vitals. SIGURG is taken for MainThreadStack().
void InstallStackHandlers();

// From one other thread at a time. Empty if the main thread does not take a signal in time, as in
// an uninterruptible system call.
std::string MainThreadStack();

struct ThrowSite {
  std::string stack;
  // The process's, before unwinding freed any.
  int64_t resident_bytes = 0;
};

// Of the last exception that was thrown on this thread, from whichever library.
ThrowSite LastThrow();

}  // namespace rankherd
