// Snapshotter copies one rank's shard of the training state into host memory, in the background.
//
// For a snapshot, the copy goes into a buffer of the node's agent, and from there to the buddy's
// agent. The writer of a checkpoint reads the same buffer, or a private one if there is no
// snapshot.
#pragma once

#include <atomic>
#include <future>
#include <memory>
#include <optional>
#include <thread>
#include <vector>

#include "rankherd/responder.h"
#include "rankherd/wire/trained_model.pb.h"
#include "storage/snapshot.h"
#include "worker/memory/side_copier.h"

namespace rankherd {

// Use this class only on the worker's main thread.
class Snapshotter {
 public:
  struct Shard {
    std::shared_ptr<const ShardLayout> layout;
    // These are views of the shard in each of kSavedStates. They must not change until AwaitCopy().
    std::vector<Weights> states;
    // The checksum that each block of the weights must have, or nothing if they are not known.
    std::vector<uint64_t> weight_checksums;
  };
  // A Copy becomes ready when the shard is in host memory. Its buffer is not reused while it lives.
  using Copy = std::shared_future<absl::StatusOr<std::shared_ptr<const File>>>;

  // `device` is that of the states.
  Snapshotter(at::Device device, HostMemory& host);

  // Stores `shard` as part of the requested snapshot, and replies once all its copies are stored.
  // `label` needs no checksums.
  void Take(Shard shard, wire::ShardLabel label, const wire::CommitRequest& request,
            const Responder<wire::CommitReply>& responder);
  // Returns the snapshot's copy of `shard` if there is one, and otherwise starts a private copy.
  // The previous private copy must no longer be in use.
  Copy CopyFor(Shard shard);
  // Allocates the buffer of the private copies, unless that has been done.
  absl::Status ReservePrivate(int64_t bytes);

  // Waits until the states are no longer being read.
  void AwaitCopy();
  // Works like AwaitCopy(), and then forgets that copy. Call it before the states change.
  void DropCopy();
  // Gives up on the buddy's copy, because the driver that asked for it is gone.
  void Abandon() { thread_.request_stop(); }

 private:
  // These two run in the background. `advanced` is called after each piece. Fill() returns the
  // checksums of a ShardLabel.
  using Advanced = std::function<void()>;
  absl::StatusOr<std::vector<uint64_t>> Fill(const File& file, const Shard& shard,
                                             const Advanced& advanced);
  absl::StatusOr<std::shared_ptr<const File>> StoreHere(const Shard& shard, wire::ShardLabel label,
                                                        const wire::BeginShard& begin,
                                                        wire::SealedShard& sealed,
                                                        const Advanced& advanced);

  std::vector<SideCopier> copiers_;
  std::shared_ptr<const File> private_;
  std::atomic<int64_t> copied_pieces_ = 0;
  // The latest copy, and the rank whose shard it has while it is that of the current states.
  Copy copy_;
  std::optional<int> copied_rank_;
  std::jthread thread_;
};

// Fills the shard's states from `stored`, which must overlap it, and may have another `dp`. Returns
// DATA_LOSS if no copy of one of them is intact.
absl::Status RestoreShard(const Snapshotter::Shard& shard,
                          const google::protobuf::RepeatedPtrField<wire::StoredShard>& stored);

}  // namespace rankherd
