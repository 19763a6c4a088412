// This file binds futures. python/rankherd/futures.py wraps them.
#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <utility>

#include "bindings/conversions.h"
#include "rankherd/future.h"

namespace rankherd {

struct BoundFuture {
  std::shared_ptr<internal::Replies> replies;
  // Waits for the value, and converts it. If this is null, the value is the list of the replies.
  std::function<nb::object()> get = nullptr;
  // For a call to Python actors, whether the driver has asked for its result.
  std::shared_ptr<std::atomic<bool>> is_read = nullptr;
};

void BindFutures(nb::module_& module);

}  // namespace rankherd
