#include "runtime/python_stack.h"

#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <csignal>
#include <set>

#include "absl/base/no_destructor.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/clock.h"

namespace rankherd {
namespace {

// This is the time for all threads together. The agent waits 800 ms for all stacks of a process.
constexpr absl::Duration kPythonStacksTimeout = absl::Milliseconds(250);

struct PythonThreads {
  static PythonThreads& Get() {
    static absl::NoDestructor<PythonThreads> threads;
    return *threads;
  }

  absl::Mutex mutex;
  std::set<pid_t> ids ABSL_GUARDED_BY(mutex);
};

PythonStackChannel python_channel = {.signal = 0, .file = -1};
std::string_view python_own_folder;
std::atomic<bool> python_stack_is_written = false;

bool SignalThread(pid_t thread, int signal) {
  return syscall(SYS_tgkill, getpid(), thread, signal) == 0;
}

void WriteDumpedFrames(absl::FunctionRef<void(std::string_view)> write) {
  std::array<char, 16384> text{};
  const ssize_t size = pread(python_channel.file, text.data(), text.size(), 0);
  std::ignore = ftruncate(python_channel.file, 0);
  lseek(python_channel.file, 0, SEEK_SET);
  WritePythonFrames(std::string_view(text.data(), std::max<ssize_t>(size, 0)), write);
}

std::string PythonStackOf(pid_t thread, absl::Time deadline) {
  python_stack_is_written = false;
  if (absl::Now() >= deadline || !SignalThread(thread, python_channel.signal)) return "";
  while (!python_stack_is_written && absl::Now() < deadline) absl::SleepFor(absl::Milliseconds(1));
  std::string stack;
  WriteDumpedFrames([&](std::string_view part) { stack += part; });
  return stack;
}

}  // namespace

PythonStackChannel EnablePythonStacks(std::string own_folder) {
  static const absl::NoDestructor<std::string> folder(std::move(own_folder));
  python_own_folder = *folder;
  python_channel = {SIGRTMAX - 2, memfd_create("rankherd-python-stack", MFD_CLOEXEC)};
  // faulthandler passes the signal on to this handler once it has written the stack.
  std::signal(python_channel.signal, [](int) { python_stack_is_written = true; });
  return python_channel;
}

void WatchPythonThread() {
  PythonThreads& threads = PythonThreads::Get();
  const absl::MutexLock lock(threads.mutex);
  std::erase_if(threads.ids, [](pid_t thread) { return !SignalThread(thread, 0); });
  threads.ids.insert(static_cast<pid_t>(syscall(SYS_gettid)));
}

std::string PythonStacks() {
  if (python_channel.file < 0) return "";
  const absl::Time deadline = absl::Now() + kPythonStacksTimeout;
  std::string stacks = PythonStackOf(getpid(), deadline);
  PythonThreads& threads = PythonThreads::Get();
  const absl::MutexLock lock(threads.mutex);
  for (const pid_t thread : threads.ids) {
    const std::string stack = PythonStackOf(thread, deadline);
    if (!stack.empty()) absl::StrAppend(&stacks, "in the Python thread ", thread, ":\n", stack);
  }
  return stacks;
}

void WriteOwnPythonStack(absl::FunctionRef<void(std::string_view)> write) {
  if (python_channel.file < 0) return;
  raise(python_channel.signal);
  WriteDumpedFrames(write);
}

void WritePythonFrames(std::string_view dump, absl::FunctionRef<void(std::string_view)> write) {
  for (const std::string_view line : absl::StrSplit(dump, '\n')) {
    const bool is_ours = !python_own_folder.empty() && absl::StrContains(line, python_own_folder);
    if (!line.starts_with("  File ") || absl::StrContains(line, "<frozen ") || is_ours) continue;
    write(line.substr(2));
    write("\n");
  }
}

}  // namespace rankherd
