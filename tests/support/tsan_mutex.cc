// Shows ThreadSanitizer the order that absl::Mutex and absl::Notification impose. The prebuilt
// Abseil has no annotations, so these stand in for its functions, for this program and for gRPC
// alike, and then call the real ones.
#include <dlfcn.h>
#include <sanitizer/tsan_interface.h>

#include <array>
#include <bit>
#include <tuple>

#include "absl/synchronization/mutex.h"
#include "absl/synchronization/notification.h"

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

// Readers seem to be ordered among themselves too, so a write under a reader's lock may go unseen.
void absl::Mutex::lock_shared() {
  CallReal<&Mutex::lock_shared>(this);
  __tsan_acquire(this);
}

void absl::Mutex::unlock_shared() {
  __tsan_release(this);
  CallReal<&Mutex::unlock_shared>(this);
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

// The order is tied to the flag's address, because the inline HasBeenNotified() acquires that.
void absl::Notification::Notify() {
  __tsan_release(&notified_yet_);
  CallReal<&Notification::Notify>(this);
}

void absl::Notification::WaitForNotification() const {
  CallReal<&Notification::WaitForNotification>(this);
  std::ignore = HasBeenNotified();
}

bool absl::Notification::WaitForNotificationWithTimeout(Duration timeout) const {
  return CallReal<&Notification::WaitForNotificationWithTimeout>(this, timeout) &&
         HasBeenNotified();
}

bool absl::Notification::WaitForNotificationWithDeadline(Time deadline) const {
  return CallReal<&Notification::WaitForNotificationWithDeadline>(this, deadline) &&
         HasBeenNotified();
}
