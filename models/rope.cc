#include "models/rope.h"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <numeric>

namespace rankherd {
namespace {

constexpr double kTurn = 2 * std::numbers::pi;

// Blends `frequency` with frequency / factor, which is the step that all RoPE scalings share.
// `keep` is 1 to leave the frequency unchanged, and 0 to divide it by the whole `factor`.
void SlowDown(float& frequency, double factor, double keep) {
  keep = std::clamp(keep, 0.0, 1.0);
  frequency = static_cast<float>(frequency * (keep + (1 - keep) / factor));
}

// Applies Llama 3's RoPE scaling. Pairs that complete many turns within the original context keep
// their frequency, and pairs that complete few are slowed by `factor`.
void ScaleAsLlama3(ConfigReader& parameters, double original_length, Rope& rope) {
  const double factor = parameters.Positive("factor");
  const double low = parameters.Positive("low_freq_factor");
  const double high = parameters.Positive("high_freq_factor");
  for (float& frequency : rope.frequencies) {
    const double turns = original_length * frequency / kTurn;
    SlowDown(frequency, factor,
             high > low ? (turns - low) / (high - low) : static_cast<double>(turns > high));
  }
}

// Applies YaRN scaling. It keeps high frequencies and slows low ones, with a ramp between them that
// is linear in the pair's index. It also sets `attention_factor`, which sharpens attention.
void ScaleAsYarn(ConfigReader& parameters, double theta, double original_length, double max_length,
                 Rope& rope) {
  const double factor = parameters.Positive("factor", max_length / original_length);
  const auto pairs = static_cast<double>(rope.frequencies.size());
  const auto pair_with_turns = [&](double turns) {
    return pairs * std::log(original_length / (turns * kTurn)) / std::log(theta);
  };
  double first = pair_with_turns(parameters.Positive("beta_fast", 32));
  double last = pair_with_turns(parameters.Positive("beta_slow", 1));
  if (parameters.Flag("truncate", true)) {
    first = std::floor(first);
    last = std::ceil(last);
  }
  first = std::max(first, 0.0);
  last = std::min(last, 2 * pairs - 1);
  const double width = first == last ? 0.001 : last - first;
  for (size_t pair = 0; pair < rope.frequencies.size(); ++pair) {
    SlowDown(rope.frequencies[pair], factor, 1 - (static_cast<double>(pair) - first) / width);
  }

  const auto gain = [&](double slope) { return 1 + 0.1 * slope * std::log(std::max(factor, 1.0)); };
  const double slope = parameters.Positive("mscale", 0);
  const double slope_of_all = parameters.Positive("mscale_all_dim", 0);
  rope.attention_factor = parameters.Positive(
      "attention_factor",
      slope > 0 && slope_of_all > 0 ? gain(slope) / gain(slope_of_all) : gain(1));
}

// Applies LongRoPE, which gives a factor for each pair, once for short sequences and once for long.
void ScaleAsLongRope(ConfigReader& parameters, double original_length, double max_length,
                     Rope& rope) {
  rope.long_frequencies = rope.frequencies;
  rope.short_positions = static_cast<int64_t>(std::min(original_length, 0x1p40));
  for (const auto& [key, frequencies] :
       {std::pair("short_factor", &rope.frequencies), {"long_factor", &rope.long_frequencies}}) {
    const nlohmann::json& factors = parameters.Raw(key);
    const auto is_positive = [](const nlohmann::json& one) { return one.is_number() && one > 0; };
    if (!factors.is_array() || factors.size() != frequencies->size() ||
        !std::all_of(factors.begin(), factors.end(), is_positive)) {
      return parameters.Fail(
          key, absl::StrCat("must be a list of ", frequencies->size(), " positive numbers"));
    }
    for (size_t pair = 0; pair < factors.size(); ++pair)
      SlowDown((*frequencies)[pair], factors[pair].get<double>(), 0);
  }
  const double factor = std::max(parameters.Positive("factor", max_length / original_length), 1.0);
  rope.attention_factor = parameters.Positive(
      "attention_factor", std::sqrt(1 + std::log(factor) / std::log(original_length)));
}

int64_t ReadRotatedChannels(ConfigReader& config, ConfigReader& parameters, int64_t head_dim,
                            const RopeDefaults& defaults) {
  const std::string key = "partial_rotary_factor";
  if (!defaults.rotated_share) {
    config.Only(key, 1);
    parameters.Only(key, 1);
    return head_dim;
  }
  const double share = parameters.Positive(key, config.Positive(key, defaults.rotated_share));
  const auto channels = static_cast<int64_t>(static_cast<double>(head_dim) * std::min(share, 1.0));
  if (share <= 1 && channels > 0 && channels % 2 == 0) return channels;
  (parameters.Raw(key).is_null() ? config : parameters)
      .Fail(key, "must select an even number of a head's channels");
  return head_dim;
}

void ReadSections(ConfigReader& parameters, const RopeDefaults& defaults, Rope& rope) {
  const int64_t pairs = std::ssize(rope.frequencies);
  const std::vector<int64_t> sections = parameters.Indices("mrope_section", defaults.sections);
  parameters.Only("mrope_interleaved", defaults.interleaved);
  if (sections.empty()) return;
  rope.coordinates = static_cast<int>(sections.size());
  if (defaults.interleaved) {
    // Once a coordinate has as many pairs as its section allows, coordinate 0 takes its turns.
    for (int64_t pair = 0; pair < pairs; ++pair) {
      const int64_t axis = pair % rope.coordinates;
      rope.axes.push_back(pair / rope.coordinates < sections[axis] ? axis : 0);
    }
  } else if (std::reduce(sections.begin(), sections.end()) == pairs) {
    for (int axis = 0; axis < rope.coordinates; ++axis)
      rope.axes.insert(rope.axes.end(), sections[axis], axis);
  } else {
    parameters.Fail("mrope_section", "must be a list of counts that add up to head_dim / 2");
  }
}

// Reads one RoPE from its section of the config. `theta` is the base, unless the section has one.
Rope ReadRopeSection(ConfigReader& config, ConfigReader& parameters, double theta, int64_t head_dim,
                     int64_t max_positions, const RopeDefaults& defaults) {
  theta = parameters.Positive("rope_theta", theta);
  Rope rope = {
      PlainFrequencies(theta, ReadRotatedChannels(config, parameters, head_dim, defaults))};

  const auto max_length = static_cast<double>(max_positions);
  const double original_length =
      config.Positive("original_max_position_embeddings",
                      parameters.Positive("original_max_position_embeddings", max_length));
  // `rope_type` overrides `type`.
  parameters.Ignore({"type"});
  const std::string type_key = parameters.Raw("rope_type").is_null() ? "type" : "rope_type";
  const nlohmann::json& type = parameters.Raw(type_key);
  if (defaults.has_longrope && (type == "longrope" || type == "su" || type == "yarn")) {
    ScaleAsLongRope(parameters, original_length, max_length, rope);
  } else if (type == "linear") {
    for (float& frequency : rope.frequencies) SlowDown(frequency, parameters.Positive("factor"), 0);
  } else if (type == "llama3") {
    ScaleAsLlama3(parameters, original_length, rope);
  } else if (type == "yarn") {
    ScaleAsYarn(parameters, theta, original_length, max_length, rope);
  } else if (!type.is_null() && type != "default" && type != "mrope") {
    parameters.Refuse(type_key, "default, linear, llama3 and yarn are");
  }

  ReadSections(parameters, defaults, rope);
  for (const std::string& key : parameters.UnreadKeys()) parameters.Refuse(key);
  return rope;
}

// If both keys are given, `rope_scaling` wins.
std::string RopeSectionOf(ConfigReader& config) {
  config.Ignore({"rope_parameters"});
  return config.Raw("rope_scaling").empty() ? "rope_parameters" : "rope_scaling";
}

}  // namespace

std::vector<float> PlainFrequencies(double theta, int64_t size) {
  std::vector<float> frequencies(size / 2);
  for (int64_t pair = 0; pair < size / 2; ++pair) {
    // The frequencies are computed in fp32, to match those that the models were trained with.
    const float exponent = static_cast<float>(2 * pair) / static_cast<float>(size);
    frequencies[pair] = 1 / std::pow(static_cast<float>(theta), exponent);
  }
  return frequencies;
}

Rope ReadRope(ConfigReader& config, int64_t head_dim, int64_t max_positions,
              const RopeDefaults& defaults) {
  const std::string section = RopeSectionOf(config);
  ConfigReader parameters = config.Section(section);
  Rope rope = ReadRopeSection(config, parameters, config.Positive("rope_theta", defaults.theta),
                              head_dim, max_positions, defaults);
  config.Adopt(section, parameters);
  return rope;
}

std::vector<Rope> ReadRopesByLayerType(ConfigReader& config, int64_t head_dim,
                                       int64_t max_positions, const RopeDefaults& defaults,
                                       std::optional<double> window_theta) {
  const double theta = config.Positive("rope_theta", defaults.theta);
  const nlohmann::json& given = config.Raw("rope_parameters");
  if (!given.contains("full_attention") && !given.contains("sliding_attention")) {
    const double base = config.Section(RopeSectionOf(config)).Positive("rope_theta", theta);
    return {ReadRope(config, head_dim, max_positions, defaults),
            Rope{PlainFrequencies(window_theta.value_or(base), head_dim)}};
  }
  ConfigReader by_type = config.Section("rope_parameters");
  std::vector<Rope> ropes;
  for (const auto& [type, base] :
       {std::pair("full_attention", theta), {"sliding_attention", window_theta.value_or(theta)}}) {
    ConfigReader parameters = by_type.Section(type);
    ropes.push_back(ReadRopeSection(config, parameters, base, head_dim, max_positions, defaults));
    if (ropes.back().coordinates > 1) parameters.Refuse("mrope_section");
    by_type.Adopt(type, parameters);
  }
  // transformers 5 may also write these two beside the sections, where they have no effect.
  by_type.Ignore({"rope_type", "rope_theta"});
  for (const std::string& key : by_type.UnreadKeys()) by_type.Refuse(key);
  config.Adopt("rope_parameters", by_type);
  if (!config.Raw("rope_scaling").empty())
    config.Fail("rope_scaling",
                "must be left out if rope_parameters has a section for each layer type");
  return ropes;
}

}  // namespace rankherd
