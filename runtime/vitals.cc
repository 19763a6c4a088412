#include "runtime/vitals.h"

#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <thread>

#include "common/os/process.h"
#include "rankherd/progress.h"
#include "rankherd/wire/vitals.pb.h"

namespace rankherd {
namespace {

constexpr auto kHeartbeatPeriod = std::chrono::milliseconds(100);
constexpr LaneKey kNoLane = {.epoch = -1};

VitalsPage unshared_page;
std::atomic<VitalsPage*> current_page = &unshared_page;

void DeclareOnMainThread(wire::Vitals::Limit limit, absl::Duration own, std::string_view what) {
  if (!OnMainThread()) return;
  ActivityCell::Declaration wait = {.limit = limit, .own_limit_ms = absl::ToInt64Milliseconds(own)};
  wait.what = what;
  Vitals::Get().Declare(wait);
}

}  // namespace

void ReportProgress() { Vitals::page().progress.fetch_add(1, std::memory_order_relaxed); }

DeclaredWait::DeclaredWait(Limit limit, std::string_view what) {
  DeclareOnMainThread(limit == Limit::kIo ? wire::Vitals::IO : wire::Vitals::STARTUP, {}, what);
}

DeclaredWait::DeclaredWait(absl::Duration limit, std::string_view what) {
  DeclareOnMainThread(wire::Vitals::OWN, limit, what);
}

DeclaredWait::~DeclaredWait() {
  if (OnMainThread()) Vitals::Get().EndDeclaration();
}

Vitals& Vitals::Get() {
  static auto* const vitals = new Vitals;
  return *vitals;
}

VitalsPage& Vitals::page() { return *current_page.load(std::memory_order_acquire); }

void Vitals::Attach(std::shared_ptr<VitalsPage> shared) {
  shared_ = std::move(shared);
  current_page = shared_.get();
  std::thread([] {
    for (;; std::this_thread::sleep_for(kHeartbeatPeriod)) ++page().heartbeats;
  }).detach();
}

void Vitals::PublishActivity() {
  activity_.declared = declarations_.empty() ? ActivityCell::Declaration() : declarations_.back();
  activity_.wait = waits_.for_controller > 0          ? wire::Vitals::CONTROLLER
                   : waits_.for_replies == 0          ? wire::Vitals::NONE
                   : waits_.untimed == waits_.callers ? wire::Vitals::REPLIES
                                                      : wire::Vitals::POLLING;
  page().activity.Store(activity_);
}

void Vitals::CountCall() {
  const absl::MutexLock lock(mutex_);
  // A call counts as progress only if no other is pending. Otherwise new calls would hide a hang.
  if (activity_.calls++ == activity_.replies) ReportProgress();
  PublishActivity();
}

void Vitals::CountReply() {
  const absl::MutexLock lock(mutex_);
  if (++activity_.replies == activity_.calls) ReportProgress();
  PublishActivity();
}

void Vitals::ChangeWaits(absl::FunctionRef<void(Waits&)> change) {
  const absl::MutexLock lock(mutex_);
  ReportProgress();
  change(waits_);
  PublishActivity();
}

void Vitals::BeginCall(std::string_view role, std::string_view method, int64_t gang_call) {
  const absl::MutexLock lock(mutex_);
  ReportProgress();
  activity_.role = role;
  activity_.method = method;
  activity_.call = running_gang_call_ = gang_call;
  PublishActivity();
}

void Vitals::EndCall(bool succeeded, bool replied) {
  const absl::MutexLock lock(mutex_);
  ReportProgress();
  const int64_t call = std::exchange(running_gang_call_, 0);
  if (succeeded && call != 0) activity_.returned_call = call;
  if (replied) ++activity_.replies;
  PublishActivity();
}

void Vitals::ForgetCalls() {
  const absl::MutexLock lock(mutex_);
  ReportProgress();
  activity_ = {};
  PublishActivity();
}

int64_t Vitals::running_gang_call() {
  const absl::MutexLock lock(mutex_);
  return running_gang_call_;
}

void Vitals::Declare(const ActivityCell::Declaration& wait) {
  const absl::MutexLock lock(mutex_);
  ReportProgress();
  declarations_.push_back(wait);
  PublishActivity();
}

void Vitals::EndDeclaration() {
  const absl::MutexLock lock(mutex_);
  ReportProgress();
  declarations_.pop_back();
  PublishActivity();
}

void Vitals::PublishLane(const LaneCell& lane) {
  const absl::MutexLock lock(mutex_);
  ReportProgress();
  auto use = std::ranges::find(lanes_, lane.key, &LaneUse::key);
  if (use == lanes_.end()) use = std::ranges::find(lanes_, kNoLane, &LaneUse::key);
  if (use == lanes_.end() && lanes_.size() < VitalsPage::kLanes) use = lanes_.emplace(use);
  if (use == lanes_.end()) use = std::ranges::find(lanes_, false, &LaneUse::busy);
  if (use == lanes_.end()) return;
  *use = {.key = lane.key, .busy = lane.started > lane.completed};
  page().lanes[use - lanes_.begin()].Store(lane);
  page().lanes_in_use = lanes_.size();
}

void Vitals::RemoveLane(const LaneKey& key) {
  const absl::MutexLock lock(mutex_);
  const auto use = std::ranges::find(lanes_, key, &LaneUse::key);
  if (use == lanes_.end()) return;
  ReportProgress();
  *use = {.key = kNoLane};
  page().lanes[use - lanes_.begin()].Store({});
}

void Vitals::AppendToRing(const RingCell& entry) {
  const absl::MutexLock lock(mutex_);
  page().ring[page().records % VitalsPage::kRingSize].Store(entry);
  ++page().records;
}

void Vitals::PublishDispute(int64_t epoch, std::span<const int64_t> send_bytes,
                            std::span<const int64_t> receive_bytes) {
  if (send_bytes.size() > DisputeCell::kMaxRanks) return;
  DisputeCell dispute = {.epoch = epoch, .ranks = static_cast<int32_t>(send_bytes.size())};
  std::ranges::copy(send_bytes, dispute.send_bytes.begin());
  std::ranges::copy(receive_bytes, dispute.receive_bytes.begin());
  const absl::MutexLock lock(mutex_);
  page().dispute.Store(dispute);
  ++page().disputes;
}

}  // namespace rankherd
