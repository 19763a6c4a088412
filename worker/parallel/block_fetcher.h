// Hands out a model's blocks for one pass over it.
#pragma once

#include <cstddef>
#include <vector>

#include "worker/memory/weights.h"
#include "worker/parallel/device_mesh.h"

namespace rankherd {

// Under ZeRO 3 it gathers each block while the one before is in use, and frees it when the next is
// asked for. A block that comes again returns to the tensors that it had, so an autograd graph from
// its first use is good for backward.
class BlockFetcher {
 public:
  enum class Pass : uint8_t { kForwardWithoutTower, kForward, kForwardAndBackward };

  // Both must outlive it.
  BlockFetcher(const Weights& weights, const DeviceMesh& mesh, Pass pass);

  // In the order of the pass, which is: the stage's path, and on the last stage the block with the
  // unembedding; for backward then the path in reverse, but for the embedding and what is frozen.
  // Asking twice in a row is free.
  BlockParams Fetch(size_t block);

  // Takes part in a pass that only other replicas have a use for.
  void FetchAll();

 private:
  void StartNext();

  const Weights& weights_;
  const DeviceMesh& mesh_;
  // Of the blocks that have to be gathered.
  std::vector<size_t> order_;
  // An index into order_, of the block that is on its way.
  size_t next_ = 0;
  Pending arrival_;
  // By block. At most two have memory.
  std::vector<at::Tensor> buffers_;
};

}  // namespace rankherd
