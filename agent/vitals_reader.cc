#include "agent/vitals_reader.h"

#include <algorithm>
#include <span>
#include <utility>

#include "common/text.h"

namespace rankherd {
namespace {

// A process whose heartbeat is this late is not running at all, so that time is not counted as time
// without progress.
constexpr absl::Duration kMissedHeartbeats = absl::Milliseconds(400);

wire::CollectiveRecord RecordIn(const RecordCell& cell) {
  wire::CollectiveRecord record;
  record.set_group(ValidUtf8(cell.group.view()));
  record.set_sequence(cell.sequence);
  record.set_operation(ValidUtf8(cell.operation.view()));
  record.set_tensor(ValidUtf8(cell.tensor.view()));
  record.set_label(ValidUtf8(cell.label.view()));
  record.set_digest(cell.digest);
  record.set_call(cell.call);
  return record;
}

void ReadActivity(const VitalsPage& page, wire::Vitals& vitals) {
  const ActivityCell activity = page.activity.Load();
  vitals.set_role(ValidUtf8(activity.role.view()));
  vitals.set_method(ValidUtf8(activity.method.view()));
  vitals.set_call(activity.call);
  vitals.set_returned_call(activity.returned_call);
  vitals.set_calls(activity.calls);
  vitals.set_replies(activity.replies);
  vitals.set_wait(static_cast<wire::Vitals::Wait>(activity.wait));
  vitals.set_limit(static_cast<wire::Vitals::Limit>(activity.declared.limit));
  vitals.set_own_limit_ms(activity.declared.own_limit_ms);
  vitals.set_declared(ValidUtf8(activity.declared.what.view()));
}

void ReadDispute(const VitalsPage& page, wire::Lane& lane) {
  if (page.disputes == 0 || lane.from() != lane.to() || !lane.has_unagreed()) return;
  const DisputeCell dispute = page.dispute.Load();
  if (dispute.epoch != lane.epoch()) return;
  const int ranks = std::clamp(dispute.ranks, 0, DisputeCell::kMaxRanks);
  lane.mutable_send_bytes()->Add(dispute.send_bytes.begin(), dispute.send_bytes.begin() + ranks);
  lane.mutable_receive_bytes()->Add(dispute.receive_bytes.begin(),
                                    dispute.receive_bytes.begin() + ranks);
}

void ReadLanes(const VitalsPage& page, wire::Vitals& vitals) {
  for (const auto& published :
       std::span(page.lanes).first(std::min<size_t>(page.lanes_in_use, page.lanes.size()))) {
    const LaneCell cell = published.Load();
    if (cell.started == 0) continue;
    wire::Lane& lane = *vitals.add_lanes();
    lane.set_epoch(cell.key.epoch);
    lane.set_from(cell.key.from);
    lane.set_to(cell.key.to);
    lane.set_on_stream(cell.on_stream != 0);
    lane.set_started(cell.started);
    lane.set_reached(cell.reached);
    lane.set_completed(cell.completed);
    lane.set_awaited(cell.awaited != 0);
    if (cell.oldest.sequence > 0) *lane.mutable_oldest() = RecordIn(cell.oldest);
    if (cell.unagreed.sequence > 0) *lane.mutable_unagreed() = RecordIn(cell.unagreed);
    ReadDispute(page, lane);
  }
}

wire::ProcessFindings::Entry::Stage StageOf(const RingCell& entry, const wire::Vitals& vitals) {
  using Entry = wire::ProcessFindings::Entry;
  for (const wire::Lane& lane : vitals.lanes()) {
    if (LaneKey{lane.epoch(), lane.from(), lane.to()} != entry.lane) continue;
    if (entry.record.sequence <= lane.completed()) break;
    return lane.on_stream() && entry.record.sequence > lane.reached() ? Entry::ENQUEUED
                                                                      : Entry::UNDER_WAY;
  }
  return Entry::COMPLETED;
}

}  // namespace

wire::Vitals VitalsReader::Read(const KernelState& kernel, absl::Time now) {
  wire::Vitals vitals;
  // The activity is read before the lanes. So if the vitals show that a rank has returned from a
  // call, they also show every collective that the rank started in that call.
  ReadActivity(*page_, vitals);
  ReadLanes(*page_, vitals);

  const absl::Duration step = clock_.Advance(now);
  const uint64_t heartbeats = page_->heartbeats;
  const uint64_t progress = page_->progress;
  const bool stopped = kernel.state == 'T';
  const bool awake = heartbeats > 0;
  const bool beat = std::exchange(heartbeats_, heartbeats) != heartbeats;
  silent_ = beat || !awake ? absl::ZeroDuration() : silent_ + step;
  stopped_ = std::exchange(was_stopped_, stopped) && stopped && !beat ? stopped_ + step
                                                                      : absl::ZeroDuration();
  running_ = stopped || silent_ >= kSilentAfter ? absl::ZeroDuration() : running_ + step;
  if (std::exchange(progress_, progress) != progress) {
    still_ = absl::ZeroDuration();
  } else if (!stopped && silent_ < kMissedHeartbeats) {
    still_ += step;
  }

  vitals.set_serial(++serial_);
  vitals.set_still_ms(absl::ToInt64Milliseconds(still_));
  vitals.set_silent_ms(absl::ToInt64Milliseconds(silent_));
  vitals.set_stopped_ms(stopped ? std::max<int64_t>(absl::ToInt64Milliseconds(stopped_), 1) : 0);
  vitals.set_running_ms(absl::ToInt64Milliseconds(running_));
  vitals.set_awake(awake);
  vitals.set_exiting(kernel.exiting);
  return vitals;
}

void VitalsReader::AddRing(wire::ProcessFindings& findings) const {
  const uint64_t end = page_->records;
  for (uint64_t i = end - std::min<uint64_t>(end, VitalsPage::kRingSize); i != end; ++i) {
    const RingCell cell = page_->ring[i % VitalsPage::kRingSize].Load();
    wire::ProcessFindings::Entry& entry = *findings.add_ring();
    *entry.mutable_record() = RecordIn(cell.record);
    entry.set_stage(StageOf(cell, findings.vitals()));
  }
}

}  // namespace rankherd
