#include "runtime/host/deferred_calls.h"

#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "common/text.h"
#include "rankherd/error.h"

namespace rankherd {

class DeferredCalls::Handle final : public internal::DeferredCall {
 public:
  Handle(std::shared_ptr<DeferredCalls> calls, int64_t number)
      : calls_(std::move(calls)), number_(number) {}
  Handle(const Handle&) = delete;

  ~Handle() override { Finish(absl::InternalError("the actor dropped the call without a reply")); }

  void Finish(absl::StatusOr<std::string> reply) override {
    const absl::MutexLock lock(calls_->mutex_);
    calls_->Finish(number_, std::move(reply), /*overdue=*/false);
  }

  void ExpectWithin(absl::Duration limit, std::string_view what) override {
    const absl::MutexLock lock(calls_->mutex_);
    const auto call = calls_->open_.find(number_);
    if (call == calls_->open_.end()) return;
    calls_->clock_.Advance(absl::Now());
    call->second.since = calls_->clock_.now();
    call->second.limit = limit;
    call->second.what = ValidUtf8(what);
  }

  void Watch(std::function<void()> cancel, std::function<std::string()> stack) override {
    const absl::MutexLock lock(calls_->mutex_);
    const auto call = calls_->open_.find(number_);
    if (call == calls_->open_.end()) return;
    call->second.cancel = std::move(cancel);
    call->second.stack = std::move(stack);
  }

 private:
  const std::shared_ptr<DeferredCalls> calls_;
  const int64_t number_;
};

std::shared_ptr<internal::DeferredCall> DeferredCalls::Open(const wire::CallHeader& header,
                                                            std::shared_ptr<Caller> caller,
                                                            absl::Duration limit) {
  const absl::MutexLock lock(mutex_);
  clock_.Advance(absl::Now());
  open_[++opened_] = {header, std::move(caller), clock_.now(), limit,
                      absl::StrCat("serving a call of ", header.method())};
  return std::make_shared<Handle>(shared_from_this(), opened_);
}

void DeferredCalls::Cancel(const Caller* caller, int64_t id) {
  std::function<void()> cancel;
  {
    const absl::MutexLock lock(mutex_);
    for (const auto& [number, call] : open_) {
      if (call.caller.get() == caller && call.header.id() == id) cancel = call.cancel;
    }
  }
  if (cancel) cancel();
}

bool DeferredCalls::empty() const {
  const absl::MutexLock lock(mutex_);
  return open_.empty();
}

std::vector<DeferredCalls::Finished> DeferredCalls::TakeFinished() {
  const absl::MutexLock lock(mutex_);
  return std::exchange(finished_, {});
}

void DeferredCalls::Finish(int64_t number, absl::StatusOr<std::string> reply, bool overdue) {
  const auto call = open_.extract(number);
  if (call.empty()) return;
  finished_.push_back({std::move(call.mapped().header), std::move(call.mapped().caller),
                       std::move(reply), overdue, std::move(call.mapped().stack)});
  wake_();
}

std::string DeferredCalls::CheckDeadlines() {
  const absl::MutexLock lock(mutex_);
  clock_.Advance(absl::Now());
  if (clock_.now() - checked_ < kCheckPeriod) return most_urgent_;
  checked_ = clock_.now();

  absl::Time nearest = absl::InfiniteFuture();
  for (auto next = open_.begin(); next != open_.end();) {
    const auto& [number, call] = *next++;
    const absl::Time deadline = call.since + call.limit;
    if (deadline <= clock_.now()) {
      const v1::Error error = MakeError(
          v1::Error::WORKER_HUNG,
          absl::StrCat("it has been ", call.what, " for ", Rounded(call.limit), " without a reply"),
          "If the call may rightly take so long, its actor must give it a later deadline, with "
          "rankherd.waiting() or Responder::ExpectWithin().");
      Finish(number, ToStatus(error), /*overdue=*/true);
    } else if (deadline <= nearest) {
      nearest = deadline;
      most_urgent_ = call.what;
    }
  }
  return most_urgent_;
}

void DeferredCalls::Clear() {
  const absl::MutexLock lock(mutex_);
  open_.clear();
  finished_.clear();
}

}  // namespace rankherd
