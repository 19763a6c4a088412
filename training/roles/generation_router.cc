#include "training/roles/generation_router.h"

#include <utility>

namespace rankherd {

void GenerationRouter::Add(int64_t request, int samples, int64_t conversation) {
  entries_.emplace(request, Entry{samples, conversation});
  if (const auto known = conversations_.find(conversation); known != conversations_.end()) {
    Place(request, known->second);
  } else {
    backlog_.push_back(request);
  }
}

std::vector<GenerationRouter::Assignment> GenerationRouter::Assign() {
  for (; !backlog_.empty(); backlog_.pop_front()) {
    const std::optional<int> replica = ReplicaFor(entries_.at(backlog_.front()));
    if (!replica) break;
    Place(backlog_.front(), *replica);
  }
  return std::exchange(placed_, {});
}

std::optional<int> GenerationRouter::ReplicaFor(const Entry& entry) const {
  if (const auto known = conversations_.find(entry.conversation); known != conversations_.end())
    return known->second;
  std::optional<int> best;
  for (int index = 0; index < std::ssize(replicas_); ++index) {
    const auto& [samples, is_full] = replicas_[index];
    const bool has_room = samples == 0 || (!is_full && samples < rows_);
    if (has_room && (!best || samples < replicas_[*best].samples)) best = index;
  }
  return best;
}

void GenerationRouter::Place(int64_t request, int replica) {
  Entry& entry = entries_.at(request);
  entry.replica = replica;
  replicas_[replica].samples += entry.samples;
  if (entry.conversation != 0) conversations_[entry.conversation] = replica;
  placed_.push_back({request, replica});
}

void GenerationRouter::FinishSample(int64_t request) {
  Entry& entry = entries_.at(request);
  if (entry.replica) --replicas_[*entry.replica].samples;
  if (--entry.samples == 0) entries_.erase(request);
}

std::optional<int> GenerationRouter::Remove(int64_t request) {
  const auto removed = entries_.extract(request);
  if (removed.empty()) return std::nullopt;
  const Entry& entry = removed.mapped();
  if (entry.replica) {
    replicas_[*entry.replica].samples -= entry.samples;
    std::erase_if(placed_, [&](const Assignment& one) { return one.request == request; });
  } else {
    std::erase(backlog_, request);
  }
  return entry.replica;
}

}  // namespace rankherd
