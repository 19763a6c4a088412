// Where exceptions meet statuses. Tensor code throws, as LibTorch does; the rest returns.
#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>
#include <utility>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"

namespace rankherd {

// Carries a status, and its structured error, out through tensor code.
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

// Tells Catch() how to learn the most that this process has held on its GPU.
void SetDevicePeakProbe(int64_t (*peak_bytes)());

// Runs `body`. Returns OK, or what it threw as a structured error with the stack of the throw.
absl::Status Catch(absl::FunctionRef<void()> body);

}  // namespace rankherd
