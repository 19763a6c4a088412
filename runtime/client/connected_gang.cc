#include "runtime/client/connected_gang.h"

#include <algorithm>
#include <vector>

#include "common/status.h"
#include "common/text.h"
#include "runtime/client/worker_stream.h"
#include "runtime/vitals_page.h"

namespace rankherd {
namespace {

class ConnectedGang final : public internal::GangChannel,
                            public std::enable_shared_from_this<ConnectedGang> {
 public:
  ConnectedGang(const std::string& name, const wire::GangReady& ready,
                const wire::Assignment& driver)
      : name_(name), device_(ready.device()), attempt_(driver.attempt()) {
    for (int rank = 0; rank < ready.addresses_size(); ++rank) {
      streams_.push_back(std::make_unique<WorkerStream>(
          absl::StrCat(name, "/", rank), ready.addresses(rank),
          TrustOfNode(ready.certificates(ready.certificate_of(rank))), driver.token()));
    }
  }

  const std::string& name() const override { return name_; }
  const std::string& device() const override { return device_; }
  int size() const override { return static_cast<int>(streams_.size()); }

  std::shared_ptr<internal::Replies> Send(internal::CallBatch batch,
                                          internal::Callees callees) override {
    CountAsCaller();
    if (const absl::Status problem = Check(batch, callees); !problem.ok())
      return internal::FailedReplies(Prefixed(absl::StrCat(batch.role, ".", batch.name), problem));
    auto replies = std::make_shared<ReplySet>(batch.payloads.size());
    wire::CallHeader header;
    header.set_role(batch.role);
    header.set_attempt(attempt_);
    if (batch.create) {
      header.set_create(batch.name);
    } else {
      header.set_method(batch.name);
    }
    const absl::MutexLock lock(order_);
    if (callees == internal::Callees::kAllRanks) gang_calls_ |= kWholeGangCallStep - 1;
    if (callees != internal::Callees::kOneRank) header.set_gang_call(++gang_calls_);
    if (batch.create) creations_.push_back({header.role(), header.create(), replies});
    std::vector<int64_t> ids(batch.payloads.size());
    for (size_t i = 0; i < ids.size(); ++i)
      ids[i] =
          streams_[batch.first_rank + i]->Send({header, std::move(batch.payloads[i])}, replies, i);
    replies->Describe({.role = header.role(),
                       .method = batch.create ? "create" : header.method(),
                       .first_rank = batch.first_rank,
                       .cancel = [weak = weak_from_this(), first = batch.first_rank,
                                  ids = std::move(ids)](size_t i) {
                         if (const auto gang = weak.lock())
                           gang->streams_[first + i]->Cancel(ids[i]);
                       }});
    return replies;
  }

  std::string TypeOf(std::string_view role) const override {
    const absl::MutexLock lock(order_);
    for (const Creation& creation : creations_) {
      if (creation.role == role && !creation.replies->failed()) return creation.type;
    }
    return "";
  }

 private:
  struct Creation {
    std::string role;
    std::string type;
    std::shared_ptr<ReplySet> replies;
  };

  absl::Status Check(const internal::CallBatch& batch, internal::Callees callees) const {
    if (!IsPlainName(batch.role)) {
      return absl::FailedPreconditionError("a role is made of letters, digits, '.', '_' and '-'");
    }
    if (callees == internal::Callees::kAllRanks && batch.payloads.size() != streams_.size()) {
      return absl::OutOfRangeError(absl::StrCat(Count(std::ssize(batch.payloads), "request"),
                                                " for ", Count(size(), "rank")));
    }
    for (const int64_t rank :
         {int64_t{batch.first_rank}, batch.first_rank + std::ssize(batch.payloads) - 1}) {
      if (rank < 0 || rank >= size())
        return absl::OutOfRangeError(absl::StrCat("no rank ", rank, " in a gang of ", size()));
    }
    if (std::ranges::count(batch.payloads, nullptr) > 0) {
      return absl::OutOfRangeError("the request exceeds protobuf's limit of 2 GiB");
    }
    return absl::OkStatus();
  }

  const std::string name_;
  const std::string device_;
  const int attempt_;
  std::vector<std::unique_ptr<WorkerStream>> streams_;
  mutable absl::Mutex order_;
  std::vector<Creation> creations_ ABSL_GUARDED_BY(order_);
  int64_t gang_calls_ ABSL_GUARDED_BY(order_) = 0;
};

}  // namespace

internal::Payload internal::Serialize(const google::protobuf::MessageLite& message) {
  auto bytes = std::make_shared<std::string>();
  return message.SerializeToString(bytes.get()) ? bytes : nullptr;
}

absl::Status internal::CheckType(const GangChannel& gang, std::string_view role,
                                 std::string_view type) {
  const std::string found = gang.TypeOf(role);
  if (found == type) return absl::OkStatus();
  if (found.empty())
    return absl::NotFoundError(absl::StrCat("gang '", gang.name(), "' has no role '", role, "'"));
  return absl::FailedPreconditionError(
      absl::StrCat("role '", role, "' is of type '", found, "', not '", type, "'"));
}

Gang ConnectGang(const std::string& name, const wire::GangReady& ready,
                 const wire::Assignment& driver) {
  return Gang(std::make_shared<ConnectedGang>(name, ready, driver));
}

}  // namespace rankherd
