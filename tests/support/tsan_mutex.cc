// Shows ThreadSanitizer the order that absl::Mutex imposes. The prebuilt Abseil has no annotations,
// so these stand in for its functions, for this program and for gRPC alike, and then call the real
// ones.
#include <dlfcn.h>
#include <sanitizer/tsan_interface.h>

#include <array>
#include <bit>

#include "absl/synchronization/mutex.h"

extern "C" void AnnotateIgnoreReadsBegin(const char* file, int line);
extern "C" void AnnotateIgnoreReadsEnd(const char* file, int line);

namespace {

// While it exists, this thread may evaluate any waiter's condition, at a moment when it seems to
// hold no lock.
struct InsideMutex {
  InsideMutex() { AnnotateIgnoreReadsBegin("", 0); }
  ~InsideMutex() { AnnotateIgnoreReadsEnd("", 0); }
};

template <auto kMethod, class... Arguments>
auto CallReal(Arguments... arguments) {
  using Function = std::invoke_result_t<decltype(kMethod), Arguments...> (*)(Arguments...);
  static const auto real = [] {
    Dl_info self;
    dladdr(std::bit_cast<std::array<void*, 2>>(kMethod)[0], &self);
    return reinterpret_cast<Function>(dlsym(RTLD_NEXT, self.dli_sname));
  }();
  const InsideMutex inside;
  return real(arguments...);
}

bool Acquired(absl::Mutex* mutex, bool result) {
  __tsan_acquire(mutex);
  return result;
}

}  // namespace

void absl::Mutex::lock() {
  CallReal<&Mutex::lock>(this);
  __tsan_acquire(this);
}

bool absl::Mutex::try_lock() { return CallReal<&Mutex::try_lock>(this) && Acquired(this, true); }

void absl::Mutex::unlock() {
  __tsan_release(this);
  CallReal<&Mutex::unlock>(this);
}

bool absl::Mutex::LockWhenCommon(const Condition& cond, synchronization_internal::KernelTimeout t,
                                 bool write) {
  return Acquired(this,
                  CallReal<&Mutex::LockWhenCommon, Mutex*, const Condition&>(this, cond, t, write));
}

bool absl::Mutex::AwaitCommon(const Condition& cond, synchronization_internal::KernelTimeout t) {
  __tsan_release(this);
  return Acquired(this, CallReal<&Mutex::AwaitCommon, Mutex*, const Condition&>(this, cond, t));
}

bool absl::CondVar::WaitCommon(Mutex* mutex, synchronization_internal::KernelTimeout t) {
  __tsan_release(mutex);
  return Acquired(mutex, CallReal<&CondVar::WaitCommon>(this, mutex, t));
}
