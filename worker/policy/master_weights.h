// The policy's weights in their two forms: those that are updated, and those that are computed
// with.
#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>

#include "absl/status/statusor.h"
#include "worker/model/parked_weights.h"
#include "worker/parallel/device_mesh.h"

namespace rankherd {

class MasterWeights {
 public:
  // Reads only what this rank updates. For all ranks together. With `host`, the master weights live
  // there, and the others are parked there.
  static absl::StatusOr<MasterWeights> Load(const std::filesystem::path& folder,
                                            const DeviceMesh& mesh, at::ScalarType compute_type,
                                            HostMemory* host);

  // fp32, and divided from ZeRO 1 on.
  Weights& master() { return master_; }
  // Divided only under ZeRO 3. In fp32 on one device, the master weights lie within these.
  const std::shared_ptr<ParkedWeights>& compute() const { return compute_; }

  // Brings compute() up to date with master(). For all ranks together.
  void Publish(int64_t version);

 private:
  Group replicas_;
  Weights master_;
  std::shared_ptr<ParkedWeights> compute_;
};

}  // namespace rankherd
