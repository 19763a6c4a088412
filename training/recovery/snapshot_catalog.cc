#include "training/recovery/snapshot_catalog.h"

#include <algorithm>
#include <ranges>

#include "absl/time/clock.h"
#include "common/parallel.h"
#include "common/status.h"
#include "rankherd/progress.h"
#include "runtime/agent_link.h"
#include "storage/snapshot.h"

namespace rankherd {
namespace {

constexpr int kAgentsAtOnce = 32;
// A node that the job has left may have the only copy of a snapshot, and its loss is no error of
// the job. So the driver keeps asking it until it answers, or until the controller has given it up.
constexpr absl::Duration kWaitForLeftNodes = absl::Seconds(30);

absl::Status AskEachAgent(const wire::Whereabouts& where,
                          absl::FunctionRef<absl::Status(int, const AgentClient&)> ask) {
  const DeclaredWait wait(DeclaredWait::Limit::kIo, "asking the job's agents about its snapshots");
  return ForEachInParallel(where.agents_size(), kAgentsAtOnce, [&](int64_t index, int /*lane*/) {
    const auto agent = static_cast<int>(index);
    return ask(agent, AgentLink::Current()->ClientOf(where.agents(agent)));
  });
}

bool IsComplete(const Snapshot& snapshot, int copies) {
  const auto is_whole = [&](const auto& role) {
    return std::ranges::all_of(
        role.second, [&](const wire::StoredShard& shard) { return shard.copies_size() >= copies; });
  };
  return std::ssize(snapshot.roles) == 1 + snapshot.step.state().roles_size() &&
         std::ranges::all_of(snapshot.roles, is_whole);
}

}  // namespace

absl::StatusOr<SnapshotCatalog> SnapshotCatalog::Gather(bool lenient) {
  AgentLink& link = *AgentLink::Current();
  wire::Request request;
  request.set_locate(true);
  for (const absl::Time start = absl::Now();; absl::SleepFor(absl::Milliseconds(200))) {
    RH_ASSIGN(const wire::Response response, link.Ask(request));
    SnapshotCatalog catalog = {response.whereabouts(), {}};
    catalog.lists.resize(catalog.where.agents_size());
    const bool may_wait = absl::Now() - start < kWaitForLeftNodes;
    std::atomic<bool> waits = false;
    RH_TRY(AskEachAgent(catalog.where, [&](int index, const AgentClient& agent) {
      absl::StatusOr<wire::ShardList> list = agent.List(link.assignment().job());
      if (list.ok()) {
        catalog.lists[index] = *std::move(list);
      } else if (!lenient) {
        if (index < catalog.where.current_nodes() || !may_wait) return list.status();
        waits = true;
      }
      return absl::OkStatus();
    }));
    if (!waits) return catalog;
  }
}

std::optional<Snapshot> SnapshotCatalog::NewestComplete(int copies) const {
  std::map<int64_t, Snapshot> snapshots;
  for (int agent = 0; agent < std::ssize(lists); ++agent) {
    for (const wire::SealedShard& sealed : lists[agent].shards()) {
      Snapshot& snapshot = snapshots[sealed.buffer().snapshot()];
      snapshot.number = sealed.buffer().snapshot();
      wire::ShardLabel label;
      if (!label.ParseFromString(sealed.label()) ||
          (!snapshot.step.has_state() && !snapshot.step.ParseFromString(sealed.step())))
        continue;
      std::vector<wire::StoredShard>& shards = snapshot.roles[label.mesh().role()];
      shards.resize(Mesh::Of(label.mesh().parallel()).ranks());
      wire::StoredShard& shard = shards.at(label.rank());
      *shard.mutable_label() = std::move(label);
      wire::StoredShard::Copy& copy = *shard.add_copies();
      *copy.mutable_agent() = where.agents(agent);
      *copy.mutable_buffer() = sealed.buffer();
    }
  }
  for (auto& [number, snapshot] : std::views::reverse(snapshots)) {
    if (IsComplete(snapshot, copies)) return std::move(snapshot);
  }
  return std::nullopt;
}

absl::Status SnapshotCatalog::KeepOnly(const std::vector<int64_t>& numbers) const {
  const wire::Assignment& driver = AgentLink::Current()->assignment();
  wire::KeepSnapshots request;
  request.set_job(driver.job());
  request.mutable_kept()->Add(numbers.begin(), numbers.end());
  request.set_next(FirstSnapshotOf(driver.attempt()));
  return AskEachAgent(where, [&](int index, const AgentClient& agent) {
    const absl::Status status = agent.Keep(request);
    // A node that the job has left may be shut down at any time.
    return index < where.current_nodes() ? status : absl::OkStatus();
  });
}

}  // namespace rankherd
