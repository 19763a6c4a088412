// SmolLM3 is Llama with some layers that have no RoPE.
#include "models/families/families.h"

namespace rankherd {

ModelConfig ReadSmolLm3(ConfigReader& reader) {
  const bool bias = reader.Flag("attention_bias");
  ModelConfig config = ReadDecoder(reader, {.attention = {.qkv_bias = bias, .output_bias = bias},
                                            .mlp = {.bias = reader.Flag("mlp_bias")},
                                            .other_layer_type = "sliding_attention",
                                            .kv_heads = 4,
                                            .tied_embeddings = true,
                                            .padding_token = 128004,
                                            .rope = {.theta = 2e6}});
  // Despite its name, `no_rope_layers` has a 1 for each layer that does have RoPE.
  const std::vector<int64_t> listed = reader.Indices("no_rope_layers");
  const int64_t period = reader.Size("no_rope_layer_interval", 4);
  if (!listed.empty() && listed.size() < config.layers.size()) {
    reader.Fail("no_rope_layers", "must have one entry for each of num_hidden_layers");
    return config;
  }
  const auto lacks_rope = [&](int64_t index) {
    return listed.empty() ? (index + 1) % period == 0 : listed[index] == 0;
  };
  const bool slides = reader.Flag("use_sliding_window") && ReadWindow(reader, {});
  AddWindows(reader,
             ReadOtherLayers(reader, config, [&](int64_t i) { return slides && lacks_rope(i); }),
             /*fallback=*/{}, config);

  // Frequencies of 0 leave every head as it is.
  Rope none = config.ropes.front();
  none.frequencies.assign(none.frequencies.size(), 0);
  none.attention_factor = 1;
  config.ropes.push_back(none);
  for (int64_t index = 0; index < std::ssize(config.layers); ++index)
    config.layers[index].attention().rope = lacks_rope(index) ? 1 : 0;

  reader.Ignore({"max_window_layers"});
  RefuseOtherFeatures(reader);
  return config;
}

}  // namespace rankherd
