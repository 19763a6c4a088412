#include "bindings/unread_calls.h"

#include <algorithm>

#include "absl/base/no_destructor.h"
#include "bindings/segments.h"
#include "rankherd/error.h"
#include "runtime/agent_link.h"
#include "runtime/client/reply_set.h"

namespace rankherd {
namespace {

constexpr int kMaxWarningsOfUnread = 5;

struct WatchedCalls {
  static WatchedCalls& Get() {
    static absl::NoDestructor<WatchedCalls> calls;
    return *calls;
  }

  struct Call {
    std::weak_ptr<internal::Replies> replies;
    std::shared_ptr<std::atomic<bool>> is_read;
  };

  absl::Mutex mutex;
  std::vector<Call> calls ABSL_GUARDED_BY(mutex);
};

// Any error other than an actor's exception is a fault, which the controller reports.
void WarnIfUnread(const absl::Status& status, std::atomic<bool>& is_read) {
  static std::atomic<int> warnings = 0;
  const std::optional<v1::Error> error = ErrorIn(status);
  if (!error || !error->evidence().fields().contains("exception") || is_read.exchange(true) ||
      ++warnings > kMaxWarningsOfUnread)
    return;
  wire::Report report;
  report.mutable_note()->set_text("warning: nobody has read the result of a call in which " +
                                  error->summary());
  AgentLink::Current()->Send(report);
}

}  // namespace

BoundFuture WatchCall(std::shared_ptr<internal::Replies> replies,
                      std::vector<internal::Payload> requests) {
  std::erase_if(requests, [](const internal::Payload& own) { return !NamesASegment(*own); });
  auto is_read = std::make_shared<std::atomic<bool>>(false);
  static_cast<ReplySet&>(*replies).OnDestruction(
      [is_read, requests = std::move(requests)](const std::vector<internal::Payload>& received,
                                                const absl::Status& status) {
        for (const internal::Payload& request : requests) GiveUpSegmentOf(*request);
        for (const internal::Payload& reply : received) {
          if (reply != nullptr) GiveUpSegmentOf(*reply);
        }
        WarnIfUnread(status, *is_read);
      });
  WatchedCalls& watched = WatchedCalls::Get();
  const absl::MutexLock lock(watched.mutex);
  std::vector<WatchedCalls::Call>& calls = watched.calls;
  if (calls.size() == calls.capacity()) {
    std::erase_if(calls, [](const WatchedCalls::Call& call) { return call.replies.expired(); });
    calls.reserve(2 * calls.size() + 64);
  }
  calls.push_back({replies, is_read});
  return {.replies = std::move(replies), .is_read = std::move(is_read)};
}

void AwaitWatchedCalls() {
  WatchedCalls& watched = WatchedCalls::Get();
  absl::ReleasableMutexLock lock(watched.mutex);
  const std::vector<WatchedCalls::Call> calls = std::exchange(watched.calls, {});
  lock.Release();
  for (const WatchedCalls::Call& call : calls) {
    if (const auto replies = call.replies.lock())
      WarnIfUnread(replies->Get().status(), *call.is_read);
  }
}

}  // namespace rankherd
