#include "collectives/ledger.h"

#include <algorithm>

#include "absl/time/clock.h"
#include "collectives/watchdog.h"
#include "common/status.h"
#include "runtime/exception.h"
#include "runtime/trace.h"
#include "runtime/vitals.h"

namespace rankherd {
namespace {

// An empty collective is skipped, except for an all-to-all. Only there can one rank have no data
// while other ranks have some.
bool MovesData(const Collective& collective) {
  return collective.operation == Operation::kAllToAll || collective.input.numel() > 0;
}

Ledger::LaneId LaneIdOf(const Collective& collective, int rank) {
  if (!collective.point_to_point()) return {0, 0};
  return collective.operation == Operation::kSend ? std::pair(rank, collective.peer)
                                                  : std::pair(collective.peer, rank);
}

}  // namespace

absl::Status InCollective(const RecordCell& record, const absl::Status& status) {
  const std::string name = absl::StrCat(
      record.operation.view(), record.sequence > 0 ? absl::StrCat(" #", record.sequence) : "",
      " of ", record.group.view(),
      record.label.view().empty() ? "" : absl::StrCat(" (", record.label.view(), ")"));
  v1::Error error =
      ErrorIn(status).value_or(MakeError(v1::Error::ACTOR_EXCEPTION, status.message()));
  error.set_summary(absl::StrCat(name, ": ", error.summary()));
  AddEvidence(error, "collective", name);
  return ToStatus(error, status.code());
}

Ledger::Ledger(const Rendezvous& group)
    : group_(group.name()), epoch_(group.epoch()), rank_(group.rank()), size_(group.size()) {}

Ledger::~Ledger() {
  absl::ReleasableMutexLock advancing(ledgers_mutex);
  Watchdog::Get().Forget(this);
  const bool unfinished =
      std::ranges::any_of(lanes_, [](const auto& lane) { return !lane.second.pending.empty(); });
  advancing.Release();
  // Abort() and Close() may block, so they run without the mutex. The guards of other groups must
  // still be answered meanwhile.
  if (unfinished) {
    Abort();
  } else if (backends_.data != nullptr) {
    backends_.data->Close();
  }

  const absl::MutexLock lock(ledgers_mutex);
  for (const auto& [id, lane] : lanes_) Vitals::Get().RemoveLane(lane.key);
  lanes_.clear();
  backends_ = {};
}

absl::Status Ledger::Connect(absl::FunctionRef<absl::StatusOr<Backends>()> connect) {
  RecordCell record;
  record.operation = "connect";
  {
    const absl::MutexLock lock(ledgers_mutex);
    Lane& lane = LaneOf({0, 0});
    record = Enter(lane, record, {}).record;
    lane.agreed = lane.awaited = 1;
    lane.front_reached = true;
    Publish(lane);
    Watchdog::Get().set_paused(true);
  }
  absl::StatusOr<Backends> connected = Backends();
  const absl::Status thrown = Catch([&] {
    if (size_ > 1) connected = connect();
  });
  if (!thrown.ok()) connected = thrown;

  const absl::MutexLock lock(ledgers_mutex);
  Watchdog::Get().set_paused(false);
  if (!connected.ok()) return InCollective(record, connected.status());
  backends_ = *std::move(connected);
  Lane& lane = LaneOf({0, 0});
  lane = {.key = lane.key, .completed = 1, .agreed = 1};
  Publish(lane);
  Watchdog::Get().Watch(this);
  return absl::OkStatus();
}

Ledger::Lane& Ledger::LaneOf(LaneId id) {
  Lane& lane = lanes_[id];
  lane.key = {epoch_, id.first, id.second};
  return lane;
}

Ledger::Entry& Ledger::Enter(Lane& lane, RecordCell record, const Collective& collective) {
  const bool moves_data = collective.input.defined() && MovesData(collective);
  record.group = group_;
  record.sequence = lane.started() + 1;
  record.call = Vitals::Get().running_gang_call();
  Vitals::Get().AppendToRing({lane.key, record});
  return lane.pending.emplace_back(
      Entry{.record = record, .collective = collective, .moves_data = moves_data});
}

absl::StatusOr<Ledger::Ticket> Ledger::Start(const Collective& collective, std::string_view label) {
  Ticket ticket = {.lane = LaneIdOf(collective, rank_)};
  {
    const absl::MutexLock lock(ledgers_mutex);
    RH_TRY(ClaimFailure());
    Lane& lane = LaneOf(ticket.lane);
    Entry& entry = Enter(lane, RecordOf(collective, rank_, label), collective);
    ticket.sequence = entry.record.sequence;
    if (size_ > 1) {
      auto guard = Guard::Start(*backends_.guard, collective, entry.record.digest, rank_, size_);
      Fail(entry.record, guard.status());
      if (guard.ok()) entry.guard = *std::move(guard);
    }
    Publish(lane);
    Watchdog::Get().AdvanceAll();
    RH_TRY(ClaimFailure());
  }
  if (on_stream() && MovesData(collective)) RH_TRY(Launch(ticket, collective));
  return ticket;
}

absl::Status Ledger::Launch(const Ticket& ticket, const Collective& collective) {
  absl::StatusOr<std::unique_ptr<StreamEvent>> input_ready = backends_.data->FollowComputeStream();
  int64_t awaited = 0;
  {
    // NCCL connects to a peer on first use, and accepts no further call until it has. So the launch
    // can block, and the collective is published as awaited while the launch lasts.
    const absl::MutexLock lock(ledgers_mutex);
    Lane& lane = LaneOf(ticket.lane);
    Entry& entry = lane.pending.back();
    Fail(entry.record, input_ready.status());
    RH_TRY(ClaimFailure());
    entry.input_ready = *std::move(input_ready);
    // The entry lets go of the tensors, because the transfer will keep them alive.
    entry.collective.input = entry.collective.output = at::Tensor();
    Advance();
    awaited = std::exchange(lane.awaited, ticket.sequence);
    Publish(lane);
  }
  absl::StatusOr<std::unique_ptr<Transfer>> transfer = backends_.data->Start(collective);

  const absl::MutexLock lock(ledgers_mutex);
  Lane& lane = LaneOf(ticket.lane);
  lane.awaited = awaited;
  Fail(lane.pending.back().record, transfer.status());
  if (transfer.ok()) lane.pending.back().transfer = *std::move(transfer);
  Publish(lane);
  return ClaimFailure();
}

absl::Status Ledger::Wait(const Ticket& ticket) {
  if (!on_stream()) return AwaitOnHost(ticket);
  const absl::MutexLock lock(ledgers_mutex);
  RH_TRY(ClaimFailure());
  Lane& lane = LaneOf(ticket.lane);
  if (ticket.sequence <= lane.completed) return absl::OkStatus();
  Entry& entry = lane.pending[ticket.sequence - lane.completed - 1];
  if (entry.transfer != nullptr) Fail(entry.record, entry.transfer->HoldComputeStream());
  lane.awaited = std::max(lane.awaited, ticket.sequence);
  Publish(lane);
  return ClaimFailure();
}

absl::Status Ledger::AwaitOnHost(const Ticket& ticket) {
  absl::ReleasableMutexLock lock(ledgers_mutex);
  RH_TRY(ClaimFailure());
  Lane& lane = LaneOf(ticket.lane);
  if (ticket.sequence <= lane.completed) return absl::OkStatus();
  const TraceSpan span("wait for",
                       lane.pending[ticket.sequence - lane.completed - 1].record.label.view());
  lane.awaited = std::max(lane.awaited, ticket.sequence);
  Publish(lane);
  const int64_t first = lane.completed + 1;
  lock.Release();

  for (int64_t next = first; next <= ticket.sequence; ++next) {
    for (const auto& [count, awaited] :
         {std::pair(&Lane::agreed, Awaited::kPeers), std::pair(&Lane::completed, Awaited::kData)}) {
      RH_TRY(backends_.guard->Poll(
          [&, count = count]() -> absl::StatusOr<bool> {
            const absl::MutexLock poll_lock(ledgers_mutex);
            if (lane.*count < next) Watchdog::Get().AdvanceAll();
            RH_TRY(ClaimFailure());
            return lane.*count >= next;
          },
          awaited));
    }
  }
  return absl::OkStatus();
}

Ledger::Ticket Ledger::Latest() {
  const absl::MutexLock lock(ledgers_mutex);
  return {.lane = {0, 0}, .sequence = LaneOf({0, 0}).started()};
}

absl::Status Ledger::Settle() {
  std::vector<Ticket> latest;
  {
    const absl::MutexLock lock(ledgers_mutex);
    for (const auto& [id, lane] : lanes_) latest.push_back({id, lane.started()});
  }
  for (const Ticket& ticket : latest) RH_TRY(AwaitOnHost(ticket));
  return absl::OkStatus();
}

void Ledger::Abort() const {
  if (backends_.guard == nullptr) return;
  backends_.guard->Abort();
  backends_.data->Abort();
}

void Ledger::Advance() {
  for (auto& [id, lane] : lanes_) {
    // On a stream, guards keep advancing after a device error, because a mismatch may have caused
    // it.
    if (lane.pending.empty() || (!failure_.ok() && !on_stream())) continue;
    if (size_ > 1 && backends_.guard->aborted()) {
      Vitals::Get().RemoveLane(lane.key);  // Nobody waits for an aborted lane.
      continue;
    }
    const auto position = [&lane = lane] {
      return std::tuple(lane.agreed, lane.completed, lane.front_reached);
    };
    const auto before = position();
    if (const absl::Status status = AdvanceGuards(lane); !status.ok()) {
      Fail(lane.pending[lane.agreed - lane.completed].record, status);
    } else if (const absl::Status moved = AdvanceTransfers(lane); !moved.ok()) {
      Fail(lane.pending.front().record, moved);
    }
    if (position() != before) Publish(lane);
  }
}

absl::Status Ledger::AdvanceGuards(Lane& lane) {
  for (; lane.agreed < lane.started(); ++lane.agreed) {
    Entry& entry = lane.pending[lane.agreed - lane.completed];
    if (!entry.guard) continue;
    RH_ASSIGN(const Guard::Outcome outcome, entry.guard->Test());
    if (outcome == Guard::Outcome::kPartsDiffer && !std::exchange(entry.disputed, true)) {
      Vitals::Get().PublishDispute(epoch_, entry.collective.send_bytes,
                                   entry.collective.receive_bytes);
    }
    if (outcome != Guard::Outcome::kAgreed) break;
    if (!on_stream() && entry.moves_data) {
      RH_ASSIGN(entry.transfer, backends_.data->Start(entry.collective));
    }
  }
  return absl::OkStatus();
}

absl::Status Ledger::AdvanceTransfers(Lane& lane) {
  for (; !lane.pending.empty(); lane.pending.pop_front(), ++lane.completed) {
    const Entry& front = lane.pending.front();
    bool complete = size_ == 1 || !front.moves_data;
    if (front.transfer != nullptr) {
      RH_ASSIGN(complete, front.transfer->Test());
    }
    bool reached = complete || !on_stream();
    if (!reached && front.input_ready != nullptr) {
      RH_ASSIGN(reached, front.input_ready->Reached());
    }
    lane.front_reached = reached;
    if (!complete || lane.agreed == lane.completed) return absl::OkStatus();
  }
  lane.front_reached = false;
  return absl::OkStatus();
}

void Ledger::Publish(const Lane& lane) const {
  LaneCell cell = {.key = lane.key,
                   .on_stream = static_cast<uint8_t>(on_stream()),
                   .awaited = static_cast<uint8_t>(lane.awaited > lane.completed),
                   .started = lane.started(),
                   .reached = lane.completed + (lane.front_reached ? 1 : 0),
                   .completed = lane.completed};
  if (!lane.pending.empty()) cell.oldest = lane.pending.front().record;
  if (lane.agreed < lane.started())
    cell.unagreed = lane.pending[lane.agreed - lane.completed].record;
  Vitals::Get().PublishLane(cell);
}

void Ledger::Fail(const RecordCell& record, const absl::Status& status) {
  if (status.ok() || !failure_.ok()) return;
  failure_ = InCollective(record, status);
  if (!absl::IsAborted(status)) unclaimed_since_ = absl::Now();
}

absl::Status Ledger::ClaimFailure() {
  unclaimed_since_ = absl::InfiniteFuture();
  if (failure_.ok() && size_ > 1 && backends_.guard->aborted()) return CommunicatorAborted();
  return failure_;
}

absl::Status Ledger::TakeFailureOlderThan(absl::Time time) {
  return unclaimed_since_ < time ? ClaimFailure() : absl::OkStatus();
}

}  // namespace rankherd
