// OffloadedWeights can keep weights in host memory, and copy them to their device only while they
// are in use. It also guards them with checksums while they should not change.
#pragma once

#include <memory>
#include <optional>

#include "worker/memory/host_memory.h"
#include "worker/memory/weight_checksums.h"

namespace rankherd {

class OffloadedWeights {
 public:
  // The weights stay on their device for as long as any Lease lives.
  class [[nodiscard]] Lease {
   public:
    Lease(const Lease&) = delete;
    ~Lease() {
      if (--owner_.leases_ == 0) owner_.Offload();
    }

    Weights& operator*() const { return owner_.weights_; }
    Weights* operator->() const { return &owner_.weights_; }

   private:
    friend class OffloadedWeights;
    explicit Lease(OffloadedWeights& owner) : owner_(owner) {}

    OffloadedWeights& owner_;
  };

  // If `host` is null, the weights always stay on their device, and every method costs nothing.
  explicit OffloadedWeights(Weights weights, HostMemory* host = nullptr);

  Lease Fetch();
  // Copies the weights back to the host. Call it after changing them, while the Lease is still
  // held.
  void WriteBack();

  // Returns the weights without fetching them. Unless a Lease is held, their buffers may have no
  // storage.
  const Weights& weights() const { return weights_; }
  // Returns the copy of the weights that lasts, which with offload is the one on the host.
  const Weights& at_rest() const { return on_host_ ? *on_host_ : weights_; }

  // Call Unseal() before changing the weights, and Seal() once they have been written back.
  void Seal() { checksums_.emplace(at_rest()); }
  void Unseal() { checksums_.reset(); }
  const std::optional<WeightChecksums>& checksums() const { return checksums_; }
  // Returns SILENT_CORRUPTION if the weights are sealed and have changed.
  absl::Status Verify() const {
    return checksums_ ? checksums_->Verify(at_rest()) : absl::OkStatus();
  }

 private:
  void Offload();

  Weights weights_;
  std::optional<Weights> on_host_;
  std::optional<WeightChecksums> checksums_;
  int leases_ = 0;
};

// A WeightSource is an actor whose weights a colocated actor can use without a copy.
class WeightSource {
 public:
  virtual std::shared_ptr<OffloadedWeights> SharedWeights() const = 0;

 protected:
  ~WeightSource() = default;
};

}  // namespace rankherd
