// The readers of each architecture's config, and the parts that they have in common.
//
// An architecture is a function from its config.json to a ModelConfig, and a row of the table in
// models/model_config.cc. The weights' layout and the arithmetic follow from the ModelConfig alone.
// Problems are left in the reader.
#pragma once

#include <cstdint>
#include <optional>

#include "models/config_reader.h"
#include "models/model_config.h"
#include "models/rope.h"

namespace rankherd {

ModelConfig ReadLlama(ConfigReader& reader);
ModelConfig ReadQwen2(ConfigReader& reader);
ModelConfig ReadQwen3(ConfigReader& reader);
ModelConfig ReadQwen3Moe(ConfigReader& reader);
ModelConfig ReadQwen25Vl(ConfigReader& reader);
ModelConfig ReadQwen3Vl(ConfigReader& reader);
ModelConfig ReadQwen3VlMoe(ConfigReader& reader);

// For keys that a config leaves out: the values of transformers' class for it.
struct DecoderDefaults {
  // Unset: the heads divide the hidden size.
  std::optional<int64_t> head_dim = {};
  int64_t max_positions = 32768;
  double norm_eps = 1e-6;
  RopeDefaults rope = {};
};

// Sizes and positions. The other two add a family's biases and norms to that.
ModelConfig ReadDecoder(ConfigReader& reader, const DecoderDefaults& defaults);
ModelConfig ReadQwen2Decoder(ConfigReader& reader, const DecoderDefaults& defaults);
ModelConfig ReadQwen3Decoder(ConfigReader& reader, const DecoderDefaults& defaults);

ExpertConfig ReadQwen3Experts(ConfigReader& reader, int64_t layers);

// Once all that is implemented has been read.
void RefuseOtherFeatures(ConfigReader& reader);

}  // namespace rankherd
