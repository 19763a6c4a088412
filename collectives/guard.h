// A Guard checks that all ranks have started the same collective.
//
// Neither UCC nor NCCL checks this: ranks that pass different sizes get success and wrong data, or
// hang. A guard exchanges two 64-bit words on the host. That exchange has the same shape for every
// collective, so it completes even if the collectives themselves do not match.
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "collectives/backend.h"
#include "runtime/vitals_page.h"

namespace rankherd {

// Returns the record that describes `collective`, with its digest. The caller fills in the group,
// the sequence number and the call. A send and its matching receive have the same digest.
RecordCell RecordOf(const Collective& collective, int rank, std::string_view label);

class Guard {
 public:
  enum class Outcome : uint8_t {
    kPending,
    kAgreed,
    kRecordsDiffer,
    // In an all-to-all, some rank sends a different number of bytes than its peer expects.
    kPartsDiffer,
  };

  // Starts the exchange without blocking. `host` must be a back end that only guards use.
  static absl::StatusOr<Guard> Start(Backend& host, const Collective& collective, uint64_t digest,
                                     int rank, int size);

  absl::StatusOr<Outcome> Test();

 private:
  // The two words that are exchanged. The first is the sum of the ranks' digests, or the peer's
  // digest for a send or receive. The second is a checksum of an all-to-all's sizes, which is 0 if
  // they match.
  at::Tensor words_;
  int64_t expected_ = 0;
  std::vector<std::unique_ptr<Transfer>> transfers_;
};

}  // namespace rankherd
