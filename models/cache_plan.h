// This file says which tensors a model's generation cache has, and divides a memory budget among
// them. The rollout and the memory estimate both use it.
#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "batch/cache_limits.h"
#include "models/layers/layer_kinds.h"
#include "models/model_config.h"

namespace rankherd {

// A CachePlan is for one of `tp` ranks.
class CachePlan {
 public:
  // A Place says where a layer's two tensors are among those of their kind.
  struct Place {
    CacheKind kind;
    size_t first;
  };

  // With `records_routing`, the last tensor of the kind kFull has each token's choice of experts.
  CachePlan(const ModelConfig& config, int tp, int64_t page_tokens, int64_t element_bytes,
            bool records_routing);

  const std::vector<CacheTensor>& TensorsOf(CacheKind kind) const {
    return tensors_[static_cast<size_t>(kind)];
  }
  const Place& PlaceOf(int64_t layer) const { return places_[layer]; }
  bool records_routing() const { return records_routing_; }

  // Returns the bytes of one page or state of this kind, in all layers together.
  int64_t BytesOfOne(CacheKind kind) const;
  // Returns the bytes of a cache of this size, with the spare page or state of each kind.
  double BytesOf(const CacheSize& size) const;

  // Returns the limits of a cache of `bytes`. Each kind gets the share that sequences of `longest`
  // tokens need, and one such sequence always fits.
  CacheLimits LimitsFor(double bytes, int64_t longest, int64_t prefill_tokens) const;

 private:
  int64_t page_tokens_;
  int64_t element_bytes_;
  int64_t window_;
  bool records_routing_;
  std::array<std::vector<CacheTensor>, kCacheKinds.size()> tensors_;
  std::vector<Place> places_;
};

}  // namespace rankherd
