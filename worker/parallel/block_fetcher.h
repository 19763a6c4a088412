// BlockFetcher provides each block's weights, in order, for one pass over the model.
#pragma once

#include <cstddef>
#include <vector>

#include "worker/memory/weights.h"
#include "worker/parallel/device_mesh.h"

namespace rankherd {

// Under ZeRO 3 (FSDP), it all-gathers the next block while the current one is in use, and frees a
// block when the next is fetched. A block that is fetched again is gathered into the same tensors,
// so an autograd graph from its forward pass stays valid for backward.
class BlockFetcher {
 public:
  enum class Pass : uint8_t { kForwardWithoutTower, kForward, kForwardAndBackward };

  // `weights` and `mesh` must outlive this object.
  BlockFetcher(const Weights& weights, const DeviceMesh& mesh, Pass pass);

  // Returns a block's parameters. Blocks must be fetched in the order of the pass. Forward is the
  // stage's path, followed on the last stage by the block with the unembedding. Backward is the
  // path in reverse, without the embedding and a frozen tower. Fetching a block twice in a row is
  // free.
  BlockParams Fetch(size_t block);

  // Joins every all-gather of a pass that only other replicas need to compute.
  void FetchAll();

 private:
  void StartNext();

  const Weights& weights_;
  const DeviceMesh& mesh_;
  // The blocks that have to be all-gathered, in the order of the pass.
  std::vector<size_t> order_;
  // The index in `order_` of the block whose all-gather is in flight.
  size_t next_ = 0;
  Pending arrival_;
  // The gathered buffer of each block. At most two have storage at a time.
  std::vector<at::Tensor> buffers_;
};

}  // namespace rankherd
