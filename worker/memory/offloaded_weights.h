// Weights that may wait on the host, and be on their device only while they are in use.
#pragma once

#include <memory>
#include <optional>

#include "worker/memory/host_memory.h"

namespace rankherd {

class OffloadedWeights {
 public:
  // The weights are on their device for as long as this lives. One at a time.
  class [[nodiscard]] Lease {
   public:
    Lease(const Lease&) = delete;
    ~Lease() { owner_.Park(); }

    Weights& operator*() const { return owner_.weights_; }
    Weights* operator->() const { return &owner_.weights_; }

   private:
    friend class OffloadedWeights;
    explicit Lease(OffloadedWeights& owner) : owner_(owner) {}

    OffloadedWeights& owner_;
  };

  // Without `host` they never leave, and all of this is free.
  explicit OffloadedWeights(Weights weights, HostMemory* host = nullptr);

  Lease Fetch();
  // Within a visit, after they have been changed.
  void Keep();

  // Outside a visit, its buffers may have no memory.
  const Weights& weights() const { return weights_; }

 private:
  void Park();

  Weights weights_;
  std::optional<Weights> on_host_;
};

// An actor whose weights another actor in the same worker can use without a copy.
class WeightSource {
 public:
  virtual std::shared_ptr<OffloadedWeights> SharedWeights() const = 0;

 protected:
  ~WeightSource() = default;
};

}  // namespace rankherd
