#include "tests/simulation/controller.h"

#include "absl/strings/match.h"
#include "google/protobuf/util/message_differencer.h"
#include "runtime/exception.h"

namespace rankherd::simulation {
namespace {

template <class T>
void MoveOver(std::vector<T>& from, std::vector<T>& to) {
  to.insert(to.end(), std::move_iterator(from.begin()), std::move_iterator(from.end()));
}

template <class Table>
void Overwrite(Table& table, Table& changes) {
  for (auto& [key, record] : changes) table[key] = std::move(record);
  std::erase_if(table, [](const auto& row) { return !row.second; });
}

template <class Table>
void RequireSame(const Table& stored, const Table& current, std::string_view what) {
  google::protobuf::util::MessageDifferencer differencer;
  // These may lag: a command that is repeated is dropped, and an exit brings all the vitals that
  // count.
  differencer.IgnoreField(stored::Node::descriptor()->FindFieldByName("unconfirmed"));
  differencer.IgnoreField(stored::Process::descriptor()->FindFieldByName("vitals"));
  Require(stored.size() == current.size(), what);
  for (const auto& [key, record] : current) {
    const auto& on_disk = stored.at(key);
    if (!record || !on_disk) throw std::logic_error("a record is missing");
    Require(differencer.Compare(*on_disk, *record), absl::StrCat(what, ": ", key));
    Require(!absl::StrContains(on_disk->SerializeAsString(), "hunter2"), "a secret was stored");
  }
}

void RequireOnDisk(const Records& disk, const ClusterState& state, std::string_view what) {
  Unsaved all;
  for (const auto& [name, node] : state.nodes) all.nodes.insert(name);
  for (const auto& [number, job] : state.jobs) all.AddWhole(job);
  all.submissions = all.jobs;
  const Records current = RecordsOf(state, all);
  RequireSame(disk.nodes, current.nodes, what);
  RequireSame(disk.jobs, current.jobs, what);
  RequireSame(disk.parts, current.parts, what);
  RequireSame(disk.submissions, current.submissions, what);
}

}  // namespace

void Controller::Feed(const Event& event, absl::Time now) {
  Commands commands = Apply(state_, event, now);
  MoveOver(commands.to_agents, held_.to_agents);
  MoveOver(commands.disconnect, held_.disconnect);
  MoveOver(commands.errors, held_.errors);
  MoveOver(commands.log, held_.log);
}

Commands Controller::Commit() {
  if (!state_.unsaved.empty()) {
    Records changes = RecordsOf(state_, std::exchange(state_.unsaved, {}));
    Overwrite(disk_.nodes, changes.nodes);
    Overwrite(disk_.jobs, changes.jobs);
    Overwrite(disk_.parts, changes.parts);
    Overwrite(disk_.submissions, changes.submissions);
    disk_.last_id = changes.last_id;
  }
  return std::exchange(held_, {});
}

void Controller::Restart(absl::Time now) {
  if (state_.unsaved.empty()) CheckDisk();
  held_ = {};
  state_ = ValueOrThrow(Restore(disk_));
  RequireOnDisk(disk_, state_, "something was stored and not restored");
  Feed(Restarted{absl::Seconds(5)}, now);
}

void Controller::CheckDisk() const { RequireOnDisk(disk_, state_, "a change was not stored"); }

}  // namespace rankherd::simulation
