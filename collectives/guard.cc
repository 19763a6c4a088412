#include "collectives/guard.h"

#include <array>
#include <string>

#include "absl/strings/str_join.h"
#include "common/random.h"
#include "common/status.h"

namespace rankherd {
namespace {

std::string OperationText(const Collective& collective, int rank) {
  static constexpr std::array kReductions = {"", "(max)", "(min)"};
  const char* reduction = kReductions[static_cast<size_t>(collective.reduction)];
  switch (collective.operation) {
    case Operation::kAllReduce:
      return absl::StrCat("all_reduce", reduction);
    case Operation::kAllGather:
      return "all_gather";
    case Operation::kReduceScatter:
      return absl::StrCat("reduce_scatter", reduction);
    case Operation::kAllToAll:
      return "all_to_all";
    case Operation::kBroadcast:
      return absl::StrCat("broadcast(root ", collective.peer, ")");
    case Operation::kSend:
      return absl::StrCat("send(", rank, " to ", collective.peer, ")");
    case Operation::kReceive:
      return absl::StrCat("send(", collective.peer, " to ", rank, ")");
    case Operation::kBarrier:
      return "barrier";
    case Operation::kGraph:
      return "graph";
  }
  return "";
}

std::string_view TypeText(at::ScalarType type) {
  static constexpr std::array<std::pair<at::ScalarType, std::string_view>, 6> kShortNames = {
      {{at::kFloat, "f32"},
       {at::kDouble, "f64"},
       {at::kBFloat16, "bf16"},
       {at::kHalf, "f16"},
       {at::kInt, "i32"},
       {at::kLong, "i64"}}};
  for (const auto& [known, name] : kShortNames) {
    if (known == type) return name;
  }
  return c10::toString(type);
}

std::string TensorText(const Collective& collective) {
  if (collective.operation == Operation::kBarrier) return "";
  const std::string_view type = TypeText(collective.input.scalar_type());
  // An all-to-all's shape may differ between ranks, so PartsBalance() checks its sizes instead.
  if (collective.operation == Operation::kAllToAll) return std::string(type);
  return absl::StrCat(type, "[", absl::StrJoin(collective.input.sizes(), ", "), "]");
}

// Returns the hashes of the sizes that `rank` sends in an all-to-all, minus the hashes of the sizes
// that it expects. If every sender and receiver agree, the sum over all ranks is 0.
int64_t PartsBalance(const Collective& collective, uint64_t rank) {
  const auto weight = [](uint64_t from, uint64_t to, uint64_t bytes) {
    return static_cast<int64_t>(RandomBits({from, to, bytes}) >> 32);
  };
  int64_t balance = 0;
  for (uint64_t peer = 0; peer < collective.send_bytes.size(); ++peer) {
    balance += weight(rank, peer, collective.send_bytes[peer]) -
               weight(peer, rank, collective.receive_bytes[peer]);
  }
  return balance;
}

at::Tensor GuardWords(int64_t digest, int64_t balance) {
  at::Tensor words = at::empty({2}, at::kLong);
  words.mutable_data_ptr<int64_t>()[0] = digest;
  words.mutable_data_ptr<int64_t>()[1] = balance;
  return words;
}

}  // namespace

RecordCell RecordOf(const Collective& collective, int rank, std::string_view label) {
  const std::string operation = OperationText(collective, rank);
  const std::string tensor = TensorText(collective);
  RecordCell record;
  record.operation = operation;
  record.tensor = tensor;
  record.label = label;
  for (const std::string_view text :
       {std::string_view(operation), std::string_view(tensor), label}) {
    // This is an FNV-1a step. Abseil's hashes cannot be used, as they differ between processes.
    for (const unsigned char byte : text) record.digest = (record.digest ^ byte) * 0x100000001b3;
    record.digest = RandomBits({record.digest});
  }
  record.digest >>= 18;  // The sum over 2^17 ranks must fit in an int64.
  return record;
}

absl::StatusOr<Guard> Guard::Start(Backend& host, const Collective& collective, uint64_t digest,
                                   int rank, int size) {
  Guard guard;
  const auto start = [&](const Collective& exchange) -> absl::Status {
    RH_ASSIGN(guard.transfers_.emplace_back(), host.Start(exchange));
    return absl::OkStatus();
  };
  const at::Tensor mine = GuardWords(static_cast<int64_t>(digest), PartsBalance(collective, rank));
  if (!collective.point_to_point()) {
    guard.words_ = mine;
    guard.expected_ = static_cast<int64_t>(digest) * size;
    RH_TRY(start({Operation::kAllReduce, mine, mine}));
    return guard;
  }
  guard.words_ = GuardWords(-1, 0);
  guard.expected_ = static_cast<int64_t>(digest);
  // Both ends send a guard message, so the guards of transfers in opposite directions need
  // different tags.
  const bool upward = (collective.operation == Operation::kSend) == (rank < collective.peer);
  for (const auto& [operation, words] :
       {std::pair(Operation::kSend, mine), std::pair(Operation::kReceive, guard.words_)}) {
    RH_TRY(start({.operation = operation,
                  .input = words,
                  .output = words,
                  .peer = collective.peer,
                  .tag = upward ? 1 : 0}));
  }
  return guard;
}

absl::StatusOr<Guard::Outcome> Guard::Test() {
  while (!transfers_.empty()) {
    RH_ASSIGN(const bool complete, transfers_.back()->Test());
    if (!complete) return Outcome::kPending;
    transfers_.pop_back();
  }
  const int64_t* words = words_.const_data_ptr<int64_t>();
  if (words[0] != expected_) return Outcome::kRecordsDiffer;
  return words[1] == 0 ? Outcome::kAgreed : Outcome::kPartsDiffer;
}

}  // namespace rankherd
