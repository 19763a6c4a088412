// Where each weight lives in memory, and what Hugging Face calls it.
//
// A model is a list of blocks: the embedding, each layer, and the head. A block's weights are one
// flat buffer, which is the unit of gradient reduction, optimizer work and weight sync.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "plan/model_config.h"

namespace rankherd {

enum class Param : uint8_t {
  kEmbedding,
  kAttentionNorm,
  kQkv,
  kQkvBias,
  kQueryNorm,
  kKeyNorm,
  kAttentionOutput,
  kAttentionOutputBias,
  kMlpNorm,
  kGateUp,
  kGateUpBias,
  kDown,
  kDownBias,
  kFinalNorm,
  // Absent where it is tied to kEmbedding.
  kUnembedding,
  kCount,
};

// A row-major tensor within a block's buffer.
struct Extent {
  int64_t elements() const;

  int64_t offset = 0;
  std::vector<int64_t> shape;
};

struct BlockLayout {
  struct Parameter {
    Param id;
    Extent extent;
  };
  struct Stored {
    std::string name;
    Extent extent;
  };

  // "embedding", "layer.7" or "head".
  std::string name;
  // What the model computes with. Projections of the same input are fused into one.
  std::vector<Parameter> parameters = {};
  // The same elements, as a checkpoint names and divides them.
  std::vector<Stored> stored = {};
  // A multiple of kBlockAlignment. Padding is zero.
  int64_t elements = 0;
};

inline constexpr int64_t kBlockAlignment = 1024;

std::vector<BlockLayout> LayOutWeights(const ModelConfig& config);

}  // namespace rankherd
