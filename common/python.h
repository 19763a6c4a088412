// A child Python process that answers JSON requests; python/rankherd/channel.py is its other end.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "common/oom_watch.h"
#include "common/socket_link.h"
#include "common/subprocess.h"
#include "nlohmann/json.hpp"

namespace rankherd {

// Not thread-safe. The child ends with this object, or with the thread that started it.
class PythonProcess {
 public:
  using OnProgress = std::function<void(const std::string&)>;

  // The helper for the hub, tokenizers and data files. It ignores the user's Python settings.
  static absl::StatusOr<PythonProcess> StartHelper(OnProgress on_progress);

  // The host of the user's reward functions.
  static absl::StatusOr<PythonProcess> StartRewardHost();

  // INVALID_ARGUMENT if the child refuses the user's input, INTERNAL if it dies or raises anything
  // else (see Traceback()), and DEADLINE_EXCEEDED after `timeout` without a word, which also kills
  // it. RESOURCE_EXHAUSTED if the kernel has killed it for lack of memory.
  absl::StatusOr<nlohmann::json> Call(std::string_view operation, nlohmann::json arguments,
                                      absl::Duration timeout = absl::InfiniteDuration());

  // Of the exception that failed the last call, if one did.
  const std::string& Traceback() const { return traceback_; }

 private:
  static absl::StatusOr<PythonProcess> Start(std::string_view script, const char* flags,
                                             OnProgress on_progress);

  PythonProcess(SocketLink link, std::unique_ptr<Subprocess> child, OnProgress on_progress)
      : link_(std::move(link)), child_(std::move(child)), on_progress_(std::move(on_progress)) {}

  absl::StatusOr<nlohmann::json> Receive(absl::Duration timeout);

  SocketLink link_;
  std::unique_ptr<Subprocess> child_;
  OnProgress on_progress_;
  std::string traceback_;
  OomWatch oom_{FindOomCounter()};
};

}  // namespace rankherd
