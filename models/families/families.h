// This file declares each architecture's config reader, and the parts that the readers share.
//
// An architecture is a function from its config.json to a ModelConfig, and a row of the table in
// models/model_config.cc. The weight layout and the computation follow from the ModelConfig alone.
// These functions record their errors in the ConfigReader.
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

// DecoderDefaults has the values for keys that a config omits. They match the defaults of the
// family's config class in transformers.
struct DecoderDefaults {
  // If this is unset, the default is hidden_size / num_attention_heads.
  std::optional<int64_t> head_dim = {};
  int64_t max_positions = 32768;
  double norm_eps = 1e-6;
  RopeDefaults rope = {};
};

// ReadDecoder() reads a decoder's sizes and RoPE settings. The Qwen variants call it, and then set
// their family's attention biases and QK norm.
ModelConfig ReadDecoder(ConfigReader& reader, const DecoderDefaults& defaults);
ModelConfig ReadQwen2Decoder(ConfigReader& reader, const DecoderDefaults& defaults);
ModelConfig ReadQwen3Decoder(ConfigReader& reader, const DecoderDefaults& defaults);

ExpertConfig ReadQwen3Experts(ConfigReader& reader, int64_t layers);

// Records an error for any unread key that looks as if it changes the computation. Call it after
// all supported keys have been read.
void RefuseOtherFeatures(ConfigReader& reader);

}  // namespace rankherd
