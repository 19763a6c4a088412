// A Promise is the source of a Future whose value the driver assembles itself, from the replies to
// calls that may not have been made yet.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <utility>

#include "runtime/client/reply_set.h"

namespace rankherd {

// Copies of a Promise share one future. Call either Set() or Fail(), and only once.
template <class T>
class Promise {
 public:
  // `work` names the work in error messages. `on_cancel` is called, on any thread, if the future is
  // cancelled or runs out of time.
  explicit Promise(const std::string& work, std::function<void()> on_cancel = [] {}) {
    set_->Describe(
        {.method = work, .cancel = [on_cancel = std::move(on_cancel)](size_t) { on_cancel(); }});
  }

  Future<T> future() const {
    return {set_, [set = set_, value = value_]() -> absl::StatusOr<T> {
              if (const auto settled = set->Get(); !settled.ok()) return settled.status();
              return *value;
            }};
  }

  void Set(T value) const {
    *value_ = std::move(value);
    set_->Deliver(0, nullptr);
  }
  void Fail(const absl::Status& error) const { set_->Fail(error); }

 private:
  std::shared_ptr<ReplySet> set_ = std::make_shared<ReplySet>(1);
  std::shared_ptr<T> value_ = std::make_shared<T>();
};

}  // namespace rankherd
