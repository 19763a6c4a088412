// This file converts between exceptions and statuses. Tensor code throws exceptions, as LibTorch
// does, and all other code returns statuses.
#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "rankherd/v1/error.pb.h"

namespace rankherd {

// A StatusError is an exception that carries a status, with its structured error, through tensor
// code.
class StatusError : public std::runtime_error {
 public:
  explicit StatusError(absl::Status status)
      : std::runtime_error(std::string(status.message())), status_(std::move(status)) {}

  const absl::Status& status() const { return status_; }

 private:
  absl::Status status_;
};

inline void ThrowIfError(const absl::Status& status) {
  if (!status.ok()) throw StatusError(status);
}

template <class T>
T ValueOrThrow(absl::StatusOr<T> result) {
  ThrowIfError(result.status());
  return *std::move(result);
}

// Sets the function that returns this process's peak GPU memory, for out-of-memory errors.
void SetDevicePeakProbe(int64_t (*peak_bytes)());

// Returns the error for an exception with this message: OUT_OF_MEMORY or DEVICE_ERROR if the
// message is LibTorch's for one of those, and otherwise ACTOR_EXCEPTION.
v1::Error ErrorOfException(std::string_view message, bool is_bad_alloc, int64_t resident_bytes);

// Runs `body`, and returns OK. If `body` throws, it returns a structured error that includes the
// stack trace of the throw.
absl::Status Catch(absl::FunctionRef<void()> body);

}  // namespace rankherd
