#include "runtime/init.h"

#include <openssl/crypto.h>

#include "absl/synchronization/mutex.h"
#include "common/log.h"
#include "runtime/stack.h"

namespace rankherd {

void InitProcess() {
  // conda-forge's Abseil is built with this check on, and it slows every lock that gRPC takes.
  absl::SetMutexDeadlockDetectionMode(absl::OnDeadlockCycle::kIgnore);
  // At exit, OpenSSL would free what gRPC's threads may still be using.
  OPENSSL_init_crypto(OPENSSL_INIT_NO_ATEXIT, nullptr);
  InitLog();
  InstallStackHandlers();
}

}  // namespace rankherd
