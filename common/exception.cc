#include "common/exception.h"

#include <new>
#include <string_view>

#include "absl/strings/match.h"
#include "common/status.h"

namespace rankherd {
namespace {

// LibTorch puts the cause on the first line, and a stack after it.
absl::Status Thrown(v1::Error::Kind kind, std::string_view what) {
  v1::Error error = MakeError(kind, what.substr(0, what.find('\n')));
  AddEvidence(error, "message", what.substr(0, 16384));
  return ToStatus(error);
}

// LibTorch's allocators and CUDA checks throw types that this folder cannot name.
v1::Error::Kind KindOfException(std::string_view what) {
  if (absl::StrContains(what, "DefaultCPUAllocator") ||
      absl::StrContains(what, "CUDA out of memory")) {
    return v1::Error::OUT_OF_MEMORY;
  }
  return what.starts_with("CUDA error") ? v1::Error::DEVICE_ERROR : v1::Error::ACTOR_EXCEPTION;
}

}  // namespace

absl::Status Catch(absl::FunctionRef<void()> body) {
  try {
    body();
    return absl::OkStatus();
  } catch (const StatusError& error) {
    return error.status();
  } catch (const std::bad_alloc& error) {
    return Thrown(v1::Error::OUT_OF_MEMORY, error.what());
  } catch (const std::exception& error) {
    return Thrown(KindOfException(error.what()), error.what());
  } catch (...) {
    return Thrown(v1::Error::ACTOR_EXCEPTION, "an exception that is no std::exception");
  }
}

}  // namespace rankherd
