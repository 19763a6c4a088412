#include "runtime/stack.h"

#include <dlfcn.h>
#include <execinfo.h>
#include <fcntl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <cerrno>
#include <csetjmp>
#include <csignal>
#include <cstring>
#include <span>

#include "absl/debugging/symbolize.h"
#include "absl/functional/function_ref.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "common/os/process.h"
#include "runtime/python_stack.h"
#include "runtime/vitals.h"

namespace rankherd {
namespace {

constexpr std::array kFatalSignals = {SIGSEGV, SIGBUS, SIGILL, SIGFPE, SIGABRT, SIGTRAP};
constexpr absl::Duration kStackSampleTimeout = absl::Milliseconds(300);
// A trace from a signal handler skips two frames: the handler and the kernel's signal trampoline.
constexpr int kHandlerFrames = 2;

// Frames holds a stack trace. Capture() and Write() do not allocate, so they also work after a
// crash inside malloc.
class Frames {
 public:
  // This uses glibc's backtrace(), which reads the unwind tables. Abseil's unwinder would need
  // frame pointers, which LibTorch omits.
  [[gnu::always_inline]] void Capture(int skipped) {
    count_ = backtrace(addresses_.data(), addresses_.size());
    skipped_ = std::min(skipped, count_);
  }

  void Write(absl::FunctionRef<void(std::string_view)> write) const {
    for (void* address : std::span(addresses_).first(count_).subspan(skipped_)) {
      // Look up the byte before the return address, which itself may belong to the next function.
      const char* call = static_cast<const char*>(address) - 1;
      std::array<char, 256> name{};
      if (absl::Symbolize(call, name.data(), name.size())) {
        write(name.data());
      } else if (Dl_info library; dladdr(call, &library) != 0) {
        const std::string_view path = library.dli_fname;
        write(path.substr(path.rfind('/') + 1));
        write("+0x");
        write(
            absl::AlphaNum(absl::Hex(call - static_cast<const char*>(library.dli_fbase))).Piece());
      } else {
        write("?");
      }
      write("\n");
    }
  }

  std::string ToString() const {
    std::string text;
    Write([&](std::string_view part) { text += part; });
    return text;
  }

 private:
  std::array<void*, 64> addresses_ = {};
  int count_ = 0;
  int skipped_ = 0;
};

enum class StackSampleState : uint8_t { kIdle, kAsked, kWriting, kWritten };

Frames main_frames;
std::atomic<StackSampleState> main_sample_state = StackSampleState::kIdle;
sigjmp_buf failed_sample;
std::atomic<int> first_fatal_signal = 0;
thread_local Frames throw_frames;
thread_local int64_t throw_resident_bytes = 0;

void SampleMainThread(int /*signal*/) {
  StackSampleState asked = StackSampleState::kAsked;
  if (!OnMainThread() ||
      !main_sample_state.compare_exchange_strong(asked, StackSampleState::kWriting)) {
    return;
  }
  const int saved_errno = errno;
  main_frames = {};
  if (sigsetjmp(failed_sample, /*savemask=*/1) == 0) main_frames.Capture(kHandlerFrames);
  errno = saved_errno;
  main_sample_state = StackSampleState::kWritten;
}

void DieOfFirstSignal(int /*signal*/) {
  const int fatal = first_fatal_signal;
  Vitals::page().fatal_signal = fatal;
  sigset_t signals;
  sigemptyset(&signals);
  sigaddset(&signals, fatal);
  std::signal(fatal, SIG_DFL);
  pthread_sigmask(SIG_UNBLOCK, &signals, nullptr);
  raise(fatal);
}

void ReportCrash(int signal) {
  // The unwinder can crash in a hand-written assembly kernel. If that happens while the main thread
  // is being sampled, abandon the sample instead of killing a healthy process.
  if (main_sample_state == StackSampleState::kWriting && OnMainThread())
    siglongjmp(failed_sample, 1);
  if (int none = 0; !first_fatal_signal.compare_exchange_strong(none, signal)) {
    while (true) pause();  // Another thread is reporting, and will end the process.
  }
  // The alarm ends the process if the code below deadlocks on a lock that was held during the
  // crash.
  std::signal(SIGALRM, DieOfFirstSignal);
  alarm(2);

  Frames frames;
  frames.Capture(kHandlerFrames);
  auto& stack = Vitals::page().crash_stack;
  const auto append = [&](std::string_view part) { stack.Append(part); };
  WriteOwnPythonStack(append);
  frames.Write(append);
  for (const std::string_view text : {std::string_view("fatal signal in:\n"), stack.view()}) {
    std::ignore = write(STDERR_FILENO, text.data(), text.size());
  }
  DieOfFirstSignal(signal);
}

}  // namespace

int64_t ResidentBytes() {
  std::array<char, 128> text{};
  const Descriptor file(open("/proc/self/statm", O_RDONLY | O_CLOEXEC));
  if (read(file.get(), text.data(), text.size() - 1) <= 0) return 0;
  const char* second = std::strchr(text.data(), ' ');
  return second == nullptr ? 0 : std::strtoll(second, nullptr, 10) * sysconf(_SC_PAGESIZE);
}

// This function interposes on __cxa_throw, which every `throw` in every library calls, to record
// the stack of the throw. By the time that a catch block runs, those frames have been unwound.
[[noreturn, gnu::weak]] void NoteAndThrow(void* exception, void* type,
                                          void (*destroy)(void*)) asm("__cxa_throw");

void NoteAndThrow(void* exception, void* type, void (*destroy)(void*)) {
  static const auto real =
      reinterpret_cast<decltype(&NoteAndThrow)>(dlsym(RTLD_NEXT, "__cxa_throw"));
  const int saved_errno = errno;
  throw_frames.Capture(1);
  throw_resident_bytes = ResidentBytes();
  errno = saved_errno;
  real(exception, type, destroy);
  std::abort();
}

void InstallStackHandlers() {
  absl::InitializeSymbolizer("/proc/self/exe");
  Frames().Capture(0);  // The first call loads the unwinder, which a signal handler must not do.

  // Run the crash handler on an alternate stack, so that it also works after a stack overflow.
  static std::array<char, 256 << 10> spare_stack;
  const stack_t spare = {.ss_sp = spare_stack.data(), .ss_flags = 0, .ss_size = spare_stack.size()};
  sigaltstack(&spare, nullptr);

  struct sigaction action = {};
  action.sa_handler = ReportCrash;
  action.sa_flags = SA_ONSTACK;
  for (const int signal : kFatalSignals) sigaction(signal, &action, nullptr);
  action.sa_handler = SampleMainThread;
  action.sa_flags = SA_RESTART;
  sigaction(SIGURG, &action, nullptr);
}

std::string MainThreadStack() {
  if (main_sample_state != StackSampleState::kWriting) main_sample_state = StackSampleState::kAsked;
  syscall(SYS_tgkill, getpid(), getpid(), SIGURG);
  for (const absl::Time deadline = absl::Now() + kStackSampleTimeout; absl::Now() < deadline;
       absl::SleepFor(absl::Milliseconds(1))) {
    if (main_sample_state == StackSampleState::kWritten) return main_frames.ToString();
  }
  return "";
}

ThrowSite LastThrow() {
  return {.stack = throw_frames.ToString(), .resident_bytes = throw_resident_bytes};
}

}  // namespace rankherd
