#include "models/model_config.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "absl/strings/str_join.h"
#include "common/file.h"
#include "common/json_file.h"
#include "common/status.h"
#include "models/families/families.h"

namespace rankherd {
namespace {

struct Architecture {
  std::string_view model_type;
  ModelConfig (*read)(ConfigReader&);
};

constexpr auto kArchitectures = std::to_array<Architecture>({
    {"gemma3", ReadGemma3},
    {"gemma3_text", ReadGemma3Text},
    {"glm4_moe", ReadGlm4Moe},
    {"llama", ReadLlama},
    {"mistral", ReadMistral},
    {"olmo2", ReadOlmo2},
    {"olmo3", ReadOlmo3},
    {"phi3", ReadPhi3},
    {"qwen2", ReadQwen2},
    {"qwen2_5_vl", ReadQwen25Vl},
    {"qwen3", ReadQwen3},
    {"qwen3_5", ReadQwen35},
    {"qwen3_5_moe", ReadQwen35Moe},
    {"qwen3_5_moe_text", ReadQwen35MoeText},
    {"qwen3_5_text", ReadQwen35Text},
    {"qwen3_moe", ReadQwen3Moe},
    {"qwen3_vl", ReadQwen3Vl},
    {"qwen3_vl_moe", ReadQwen3VlMoe},
    {"smollm3", ReadSmolLm3},
});

bool IsClass(const nlohmann::json& name, std::string_view suffix) {
  return name.is_string() && name.get<std::string>().ends_with(suffix);
}

bool HasClass(ConfigReader& reader, std::string_view suffix) {
  return std::ranges::any_of(reader.Raw("architectures"),
                             [&](const nlohmann::json& name) { return IsClass(name, suffix); });
}

// Checks that the model's class suits `head`, and returns whether it is a classifier.
bool ReadClass(ConfigReader& reader, Head head) {
  const bool generates =
      std::ranges::all_of(reader.Raw("architectures"), [](const nlohmann::json& name) {
        return IsClass(name, "ForCausalLM") || IsClass(name, "ForConditionalGeneration");
      });
  const bool scores = HasClass(reader, "ForSequenceClassification");
  if (head == Head::kLanguage && !generates)
    reader.Refuse("architectures", "only models that generate text are");
  if (head == Head::kScore && !scores)
    reader.Fail("architectures", "must name a *ForSequenceClassification class for a reward model");
  if (generates) return false;
  if (!scores && !HasClass(reader, "ForTokenClassification"))
    reader.Refuse("architectures", "language models, and classifiers of sequences or tokens, are");

  // transformers gives a classifier two labels unless its config says otherwise.
  const bool has_names = reader.Raw("id2label").is_object();
  const int64_t labels =
      has_names ? std::ssize(reader.Raw("id2label")) : reader.Size("num_labels", 2);
  if (labels != 1) {
    reader.Fail(
        has_names ? "id2label" : "num_labels",
        absl::StrCat("gives ", labels, " labels, and a reward model or a critic needs one"));
  }
  // No dropout is applied, and the files show whether the head has a bias.
  reader.Raw("classifier_dropout");
  reader.Raw("token_classification_bias");
  return true;
}

ModelConfig ReadArchitecture(ConfigReader& reader, Head head) {
  const auto* found = std::ranges::find_if(kArchitectures, [&](const Architecture& known) {
    return reader.Raw("model_type") == known.model_type;
  });
  if (found == kArchitectures.end()) {
    const auto name = [](std::string* out, const Architecture& known) { *out += known.model_type; };
    reader.Refuse("model_type", absl::StrJoin(kArchitectures, ", ", name) + " are");
    return {};
  }
  const bool classifies = ReadClass(reader, head);
  ModelConfig config = found->read(reader);
  config.head = head;
  config.has_new_head = head == Head::kValue && !classifies;
  config.tied_embeddings = config.tied_embeddings && head == Head::kLanguage;
  if (head == Head::kScore && config.vision)
    reader.Refuse("model_type", "for a reward model, only those that read text alone are");
  return config;
}

void ReadChannels(ConfigReader& reader, const std::string& key, std::array<float, 3>& values) {
  const nlohmann::json& given = reader.Raw(key);
  if (given.is_null()) return;
  const bool is_triple = given.is_array() && given.size() == values.size();
  for (size_t channel = 0; channel < values.size(); ++channel) {
    const nlohmann::json& value = is_triple ? given[channel] : given;
    if (value.is_number() && (value > 0 || key == "image_mean")) {
      values[channel] = value.get<float>();
    } else {
      reader.Fail(key, "must be a number for each of red, green and blue");
    }
  }
}

// Reads the image processor's settings. A key that is absent keeps the architecture's default.
void ReadProcessor(ConfigReader& reader, VisionConfig& vision) {
  ImageSettings& images = vision.images;
  ReadChannels(reader, "image_mean", images.mean);
  ReadChannels(reader, "image_std", images.deviation);
  ConfigReader size = reader.Section("size");
  const auto pixels = [&](const std::string& key, const std::string& edge, int64_t& value) {
    value = static_cast<int64_t>(std::min(
        reader.Positive(key, size.Positive(edge, size.Positive(key, value))), double{1 << 26}));
  };
  pixels("min_pixels", "shortest_edge", images.min_pixels);
  pixels("max_pixels", "longest_edge", images.max_pixels);
  reader.Adopt("size", size);
  for (const char* step : {"do_resize", "do_rescale", "do_normalize"}) reader.Only(step, true);
  if (std::abs(reader.Positive("rescale_factor", 1.0 / 255) * 255 - 1) > 1e-6)
    reader.Refuse("rescale_factor", "only 1/255 is");
  reader.Only("resample", 3);  // 3 is PIL's code for bicubic resampling.
  reader.Only("patch_size", vision.patch);
  reader.Only("merge_size", vision.merge);
  reader.Only("temporal_patch_size", vision.frames);
}

// Returns "path:line" for the last component of a dotted key, or only the path if the file does not
// contain that component.
std::string LocateKey(const fs::path& path, const std::string& key) {
  const std::string text = ReadFile(path, kMaxJsonBytes).value_or("");
  const size_t at = text.find(absl::StrCat("\"", key.substr(key.rfind('.') + 1), "\""));
  if (at == std::string::npos) return path.string();
  return absl::StrCat(path.string(), ":", 1 + std::ranges::count(text.substr(0, at), '\n'));
}

absl::Status ProblemIn(const fs::path& path, const ConfigReader& reader) {
  const auto& problem = reader.problem();
  if (!problem) return absl::OkStatus();
  return Invalid(LocateKey(path, problem->key), ": ", problem->key, " ", problem->message);
}

// Reads the image processor's config, which transformers 5 saves inside processor_config.json and
// transformers 4 saves as preprocessor_config.json.
absl::Status ReadProcessorIn(const fs::path& folder, VisionConfig& vision) {
  for (const auto& [name, section] :
       {std::pair("processor_config.json", "/image_processor"), {"preprocessor_config.json", ""}}) {
    if (!Exists(folder / name)) continue;
    RH_ASSIGN(const nlohmann::json json, ReadJsonObject(folder / name));
    const nlohmann::json::json_pointer place(section);
    if (!json.contains(place) || !json[place].is_object()) continue;
    ConfigReader reader(json[place]);
    ReadProcessor(reader, vision);
    return ProblemIn(folder / name, reader);
  }
  return absl::OkStatus();
}

}  // namespace

const GatedDeltaSpec* ModelConfig::gated_delta() const {
  for (const LayerSpec& layer : layers) {
    if (const auto* spec = std::get_if<GatedDeltaSpec>(&layer.mixer)) return spec;
  }
  return nullptr;
}

const MoeSpec* ModelConfig::experts() const {
  for (const LayerSpec& layer : layers) {
    if (const auto* spec = std::get_if<MoeSpec>(&layer.mlp)) return spec;
  }
  return nullptr;
}

std::optional<int64_t> ModelConfig::window() const {
  for (const LayerSpec& layer : layers) {
    const auto* spec = std::get_if<AttentionSpec>(&layer.mixer);
    if (spec != nullptr && spec->window) return spec->window;
  }
  return std::nullopt;
}

int64_t ModelConfig::MoeLayersBefore(int64_t end) const {
  return std::count_if(layers.begin(), layers.begin() + end, [](const LayerSpec& layer) {
    return std::holds_alternative<MoeSpec>(layer.mlp);
  });
}

int64_t ModelConfig::choices_per_token() const {
  return experts() == nullptr ? 0 : MoeLayersBefore(std::ssize(layers)) * experts()->per_token;
}

ModelConfig ForSequencesUpTo(ModelConfig model, int64_t tokens) {
  for (Rope& rope : model.ropes) {
    if (!rope.short_positions || tokens <= *rope.short_positions) continue;
    rope.frequencies = rope.long_frequencies;
    rope.short_positions.reset();
  }
  return model;
}

absl::Status CheckSequenceLength(const ModelConfig& model, int64_t tokens) {
  const std::optional<int64_t>& limit = model.ropes.front().short_positions;
  if (!limit || tokens <= *limit) return absl::OkStatus();
  return absl::OutOfRangeError(absl::StrCat(
      "a sequence has ", tokens,
      " tokens, and the job uses the model's LongRoPE factors for up to ", *limit,
      "; raise data.max_prompt_tokens or rollout.max_new_tokens to use the long factors"));
}

absl::StatusOr<ModelConfig> ReadModelConfig(const fs::path& folder, Head head) {
  const fs::path path = folder / "config.json";
  RH_ASSIGN(nlohmann::json json, ReadJsonObject(path));
  ConfigReader reader(std::move(json));
  ModelConfig config = ReadArchitecture(reader, head);
  RH_TRY(ProblemIn(path, reader));
  if (config.vision) RH_TRY(ReadProcessorIn(folder, *config.vision));
  return config;
}

}  // namespace rankherd
