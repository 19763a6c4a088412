#include "common/json_file.h"
#include "models/model_config.h"
#include "storage/weight_files.h"
#include "tests/support/testing.h"

namespace rankherd {
namespace {

// A copy of a fixture, to be tampered with.
class ModelFiles : public testing::Test {
 protected:
  absl::Status Open(const std::string& model, const std::string& changes = "{}") const {
    fs::copy(Fixture(model), folder_.path(),
             fs::copy_options::recursive | fs::copy_options::skip_existing);
    nlohmann::json config = ValueOrThrow(ReadJsonObject(Fixture(model) / "config.json"));
    config.merge_patch(nlohmann::json::parse(changes));
    folder_.Write("config.json", config.dump(2));
    RH_ASSIGN(const ModelConfig parsed, ReadModelConfig(folder_.path()));
    return LocateWeights(folder_.path(), WeightLayout(parsed)).status();
  }

  TemporaryFolder folder_;
};

TEST_F(ModelFiles, AKeyThatRestatesTheArchitectureIsAccepted) {
  EXPECT_OK(Open("qwen3_moe", R"({"use_qk_norm": true, "qkv_bias": false})"));
}

TEST_F(ModelFiles, AFeatureThatIsNotImplementedIsRefusedByName) {
  const std::vector<std::pair<std::string, std::string>> features = {
      {R"({"model_type": "gpt2"})", "model_type = \"gpt2\" is not supported"},
      {R"({"architectures": ["Qwen2ForSequenceClassification"]})", "architectures"},
      {R"({"hidden_act": "gelu"})", "hidden_act"},
      {R"({"architectures": ["Qwen2ForCausalLM", "Qwen2Model"]})", "architectures"},
      {R"({"attention_dropout": 0.1})", "attention_dropout"},
      {R"({"use_sliding_window": true, "max_window_layers": 1})", "use_sliding_window"},
      {R"({"layer_types": ["full_attention", "sliding_attention"]})", "layer_types"},
      {R"({"quantization_config": {"bits": 4}})", "quantization_config"},
      {R"({"partial_rotary_factor": 0.5})", "partial_rotary_factor"},
      {R"({"rope_interleaved": true})", "rope_interleaved"},
      {R"({"final_logit_softcapping": 30})", "final_logit_softcapping"},
      {R"({"use_mrope": true})", "use_mrope"},
      {R"({"rope_scaling": {"type": "dynamic"}})", "rope_scaling.type = \"dynamic\""},
      {R"({"rope_scaling": {"mrope_section": [1, 1]}})", "rope_scaling.mrope_section"},
      {R"({"hidden_size": "wide"})", "hidden_size must be a whole number"},
      {R"({"num_key_value_heads": 3})", "must divide"},
  };
  for (const auto& [changes, message] : features)
    EXPECT_THAT(Open("qwen2", changes), FailsWith(message));
  EXPECT_THAT(std::string(Open("qwen2", features[2].first).message()),
              testing::ContainsRegex("config.json:[0-9]+: hidden_act"));
}

TEST_F(ModelFiles, SoIsOneOfATowerOrOfExperts) {
  const std::vector<std::pair<std::string, std::string>> features = {
      {R"({"text_config": {"num_experts_per_tok": 17}})", "text_config.num_experts_per_tok must"},
      {R"({"text_config": {"shared_expert_intermediate_size": 8}})", "shared_expert"},
      {R"({"text_config": {"rope_parameters": {"mrope_section": [8]}}})", "three counts"},
      {R"({"vision_config": {"hidden_act": "relu"}})", "vision_config.hidden_act"},
      {R"({"vision_config": {"deepstack_visual_indexes": [0, 3]}})", "stay below depth"},
      {R"({"vision_config": {"out_hidden_size": 32}})", "the decoder's hidden_size"},
      {R"({"vision_config": {"patch_size": 2}})", "preprocessor_config.json"},
      {R"({"quantization_config": {"bits": 4}})", "quantization_config"},
      {R"({"text_config": {"moe_intermediate_size": 4}})", "gate_up_proj has shape"},
  };
  EXPECT_OK(Open("qwen3_vl_moe"));
  for (const auto& [changes, message] : features)
    EXPECT_THAT(Open("qwen3_vl_moe", changes), FailsWith(message));
}

TEST_F(ModelFiles, SoIsOneOfAnyOtherFamily) {
  const std::vector<std::array<std::string, 3>> features = {
      {"gemma3", R"({"text_config": {"attn_logit_softcapping": 50}})",
       "text_config.attn_logit_softcapping"},
      {"gemma3", R"({"text_config": {"use_bidirectional_attention": true}})",
       "use_bidirectional_attention"},
      {"gemma3", R"({"text_config": {"hidden_activation": "gelu"}})", "hidden_activation"},
      {"gemma3", R"({"text_config": {"layer_types": ["full_attention"]}})", "one entry for each"},
      {"gemma3",
       R"({"text_config": {"rope_parameters": {"full_attention": {"rope_type": "dynamic"}}}})",
       "rope_parameters.full_attention.rope_type"},
      {"mistral", R"({"layer_types": ["sliding_attention", "linear_attention"]})", "layer_types"},
      {"mistral", R"({"sliding_window": -1})", "sliding_window"},
      {"smollm3", R"({"no_rope_layers": [1]})", "no_rope_layers"},
      {"phi3", R"({"resid_pdrop": 0.1})", "resid_pdrop"},
      {"phi3", R"({"rope_parameters": {"long_factor": [1]}})", "long_factor must be a list of 3"},
      {"phi3", R"({"rope_parameters": {"partial_rotary_factor": 0.4}})", "partial_rotary_factor"},
      {"olmo2", R"({"clip_qkv": 8})", "clip_qkv"},
      {"glm4_moe", R"({"n_group": 2})", "n_group must divide"},
      {"glm4_moe", R"({"topk_group": 4})", "topk_group"},
      {"qwen3_5_moe", R"({"linear_num_key_heads": 3})", "linear_num_key_heads must divide"},
      {"qwen3_5_moe", R"({"linear_key_head_dim": 8})", "in_proj_qkv.weight has shape"},
      {"qwen3_5", R"({"text_config": {"attn_output_gate": false}})", "attn_output_gate"},
  };
  for (const auto& [model, changes, message] : features) {
    for (const fs::path& entry : FolderEntries(folder_.path())) fs::remove_all(entry);
    ASSERT_OK(Open(model));
    EXPECT_THAT(Open(model, changes), FailsWith(message)) << changes;
  }
}

// The published OLMo 3 was trained in this way, although transformers 5.9 scales all layers.
TEST_F(ModelFiles, Olmo3ScalesRopeOnlyInItsLayersWithFullAttention) {
  ASSERT_OK(Open("olmo3", R"({"rope_parameters": {"rope_type": "yarn", "factor": 8}})"));
  const ModelConfig scaled = ValueOrThrow(ReadModelConfig(folder_.path()));
  const Rope plain = ValueOrThrow(ReadModelConfig(Fixture("olmo3"))).ropes.front();
  for (const LayerSpec& layer : scaled.layers) {
    const auto& attention = std::get<AttentionSpec>(layer.mixer);
    EXPECT_EQ(scaled.ropes[attention.rope].frequencies == plain.frequencies,
              attention.window.has_value());
    EXPECT_EQ(scaled.ropes[attention.rope].attention_factor == 1, attention.window.has_value());
  }
}

TEST_F(ModelFiles, GlmsLayersForSpeculativeDecodingAreLeftUnused) {
  EXPECT_THAT(Open("glm4_moe", R"({"num_hidden_layers": 2})"), FailsWith("has no place"));
  ASSERT_OK(Open("glm4_moe", R"({"num_hidden_layers": 2, "num_nextn_predict_layers": 1})"));
  const ModelConfig config = ValueOrThrow(ReadModelConfig(folder_.path()));
  EXPECT_TRUE(ValueOrThrow(LocateUnused(folder_.path(), config))
                  .contains("model.layers.2.mlp.gate.weight"));
}

TEST_F(ModelFiles, AProcessorsOwnFileWinsOverThatForItsImages) {
  ASSERT_OK(Open("qwen3_vl"));
  const auto most_pixels = [&] {
    return ValueOrThrow(ReadModelConfig(folder_.path()))
        .vision.value_or(VisionConfig())
        .images.max_pixels;
  };
  EXPECT_EQ(most_pixels(), 2048);
  folder_.Write("processor_config.json", R"({"image_processor": {"max_pixels": 512}})");
  EXPECT_EQ(most_pixels(), 512);
}

TEST_F(ModelFiles, NotesAndFeaturesThatAreSwitchedOffAreAccepted) {
  EXPECT_OK(Open("qwen2", R"({"unsloth_version": "1", "use_mrope": false, "pretraining_tp": 1,
                              "use_sliding_window": true, "max_window_layers": 2})"));
}

TEST_F(ModelFiles, WeightsMustMatchTheConfigExactly) {
  EXPECT_OK(Open("llama"));
  EXPECT_THAT(Open("llama", R"({"tie_word_embeddings": true})"),
              FailsWith("differs from the embedding"));
  EXPECT_THAT(Open("llama", R"({"num_hidden_layers": 3})"), FailsWith("lack model.layers.2."));
  EXPECT_THAT(Open("llama", R"({"mlp_bias": false})"), FailsWith("down_proj.bias has no place"));
  EXPECT_THAT(Open("llama", R"({"vocab_size": 301})"),
              FailsWith("[300, 24], but config.json calls for [301, 24]"));
  fs::remove(folder_.path() / "model-00002-of-00004.safetensors");
  EXPECT_THAT(
      LocateWeights(folder_.path(), WeightLayout(ValueOrThrow(ReadModelConfig(folder_.path())))),
      FailsWith("model-00002-of-00004.safetensors"));
}

TEST_F(ModelFiles, ADamagedWeightFileIsNamed) {
  ASSERT_OK(Open("qwen3"));
  const fs::path weights = folder_.path() / "model.safetensors";
  fs::resize_file(weights, fs::file_size(weights) - 1);
  EXPECT_THAT(Open("qwen3"), FailsWith("past the end of the file"));
  folder_.Write("model.safetensors", "version https://git-lfs.github.com/spec/v1\n");
  EXPECT_THAT(Open("qwen3"), FailsWith("Git LFS pointer"));
}

TEST_F(ModelFiles, BrokenJsonIsNamedWithItsLine) {
  folder_.Write("config.json", "{\n\"a\": 1,\n}");
  EXPECT_THAT(ReadModelConfig(folder_.path()), FailsWith("config.json: parse error at line 3"));
  folder_.Write("config.json", std::string(100000, '['));
  EXPECT_THAT(ReadModelConfig(folder_.path()), FailsWith("nested more than 64"));
}

}  // namespace
}  // namespace rankherd
