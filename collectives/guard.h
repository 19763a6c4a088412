// The comparison of one collective's record among its ranks.
//
// Neither UCC nor NCCL compares anything: ranks that pass different sizes get success and wrong
// data, or wait for ever. A guard is an exchange of two words on the host that has the same form
// whatever the collective is, so it completes even where the collectives themselves would not
// match.
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "collectives/backend.h"
#include "runtime/vitals_page.h"

namespace rankherd {

// All but the group, the sequence number and the call. Both ends of a send have the same digest.
RecordCell RecordOf(const Collective& collective, int rank, std::string_view label);

class Guard {
 public:
  enum class Outcome : uint8_t {
    kPending,
    kAgreed,
    kRecordsDiffer,
    // Of an all-to-all: some rank sends another amount than its peer expects.
    kPartsDiffer,
  };

  // Does not block. `host` serves nothing but guards.
  static absl::StatusOr<Guard> Start(Backend& host, const Collective& collective, uint64_t digest,
                                     int rank, int size);

  absl::StatusOr<Outcome> Test();

 private:
  // The sum over the ranks of their digests, and that of what they send less what they expect.
  at::Tensor words_;
  int64_t expected_ = 0;
  std::vector<std::unique_ptr<Transfer>> transfers_;
};

}  // namespace rankherd
