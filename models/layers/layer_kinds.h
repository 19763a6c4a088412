// This file declares what each kind of sublayer says about itself without touching a tensor: its
// parameters and their sharding, its cache, and the memory that it needs. Each kind defines these
// in one file of this folder, and has its forward pass in the file of the same name in
// worker/layers.
#pragma once

#include <array>
#include <cstdint>
#include <string>

#include "models/layers/layer_spec.h"
#include "sharding/mesh.h"

namespace rankherd {

class BlockBuilder;

// These add the sublayer's parameters to its block, and split them among the block's ranks.
void LayOut(const AttentionSpec& spec, BlockBuilder& block);
void LayOut(const GatedDeltaSpec& spec, BlockBuilder& block);
void LayOut(const MlpSpec& spec, BlockBuilder& block);
void LayOut(const MoeSpec& spec, BlockBuilder& block);

// These return what keeps `tp` ranks from splitting the mixer, as the end of a sentence about `tp`.
// They return an empty string if nothing does.
std::string WhyNotSplit(const AttentionSpec& spec, int tp);
std::string WhyNotSplit(const GatedDeltaSpec& spec, int tp);

// Generation keeps pages of all tokens for full attention, pages of the latest tokens for a sliding
// window, and one state of a fixed size for each sequence in a recurrent layer.
enum class CacheKind : uint8_t { kFull, kWindow, kState };
inline constexpr std::array kCacheKinds = {CacheKind::kFull, CacheKind::kWindow, CacheKind::kState};

// A CacheTensor is [heads, pages or states, rows, columns].
struct CacheTensor {
  enum class Type : uint8_t { kCompute, kFloat32, kInt16 };

  int64_t heads;
  int64_t rows;
  int64_t columns;
  Type type = Type::kCompute;
};

struct LayerCache {
  CacheKind kind;
  std::array<CacheTensor, 2> tensors;
};

LayerCache CacheOf(const AttentionSpec& spec, int tp, int64_t page_tokens);
LayerCache CacheOf(const GatedDeltaSpec& spec, int tp, int64_t page_tokens);

// LayerWork describes what one rank puts through a layer at once.
struct LayerWork {
  const Mesh& mesh;
  bool on_gpu;
  // The size in bytes of an element of the compute dtype.
  double element_bytes;
  double hidden;
  double tokens;
  // The most prompts and responses that the tokens form, and the numbers of those if all have their
  // full lengths.
  double segments = 1;
  double prompts = 1;
  double responses = 0;
  double prompt_length = 0;
  double response_length = 0;
};

// SublayerMemory is in bytes, and leaves out the hidden states and their norms.
struct SublayerMemory {
  // What the sublayer saves for the backward pass.
  double kept = 0;
  // The temporaries of its forward pass in training, of its backward pass, and of a prefill.
  double forward = 0;
  double backward = 0;
  double prefill = 0;
};

SublayerMemory MemoryOf(const AttentionSpec& spec, const LayerWork& work);
SublayerMemory MemoryOf(const GatedDeltaSpec& spec, const LayerWork& work);
SublayerMemory MemoryOf(const MlpSpec& spec, const LayerWork& work);
SublayerMemory MemoryOf(const MoeSpec& spec, const LayerWork& work);

// These return the settings that change what the sublayer computes, and that the shapes of its
// weights do not show. A checkpoint records them.
std::string Describe(const AttentionSpec& spec);
std::string Describe(const GatedDeltaSpec& spec);
std::string Describe(const MlpSpec& spec);
std::string Describe(const MoeSpec& spec);

}  // namespace rankherd
