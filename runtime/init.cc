#include "runtime/init.h"

#include <openssl/crypto.h>

#include "absl/synchronization/mutex.h"
#include "common/log.h"
#include "runtime/stack.h"

namespace rankherd {

void InitProcess() {
  // conda-forge builds Abseil with deadlock detection on, which slows every lock that gRPC takes.
  absl::SetMutexDeadlockDetectionMode(absl::OnDeadlockCycle::kIgnore);
  // Turn off OpenSSL's cleanup at exit, which would free state that gRPC's threads may still use.
  OPENSSL_init_crypto(OPENSSL_INIT_NO_ATEXIT, nullptr);
  InitLog();
  InstallStackHandlers();
}

}  // namespace rankherd
