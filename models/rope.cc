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
  // If both keys are given, `rope_scaling` wins. `rope_parameters` is marked as read so that it is
  // not rejected as an unknown key.
  config.Raw("rope_parameters");
  const std::string section =
      config.Raw("rope_scaling").empty() ? "rope_parameters" : "rope_scaling";
  ConfigReader parameters = config.Section(section);

  const double theta =
      parameters.Positive("rope_theta", config.Positive("rope_theta", defaults.theta));
  Rope rope = {.frequencies = PlainFrequencies(theta, head_dim)};

  const auto max_length = static_cast<double>(max_positions);
  const double original_length =
      config.Positive("original_max_position_embeddings",
                      parameters.Positive("original_max_position_embeddings", max_length));
  // `type` is marked as read, so that it is not rejected as unknown if `rope_type` overrides it.
  parameters.Raw("type");
  const std::string type_key = parameters.Raw("rope_type").is_null() ? "type" : "rope_type";
  const nlohmann::json& type = parameters.Raw(type_key);
  if (type == "linear") {
    for (float& frequency : rope.frequencies) SlowDown(frequency, parameters.Positive("factor"), 0);
  } else if (type == "llama3") {
    ScaleAsLlama3(parameters, original_length, rope);
  } else if (type == "yarn") {
    ScaleAsYarn(parameters, theta, original_length, max_length, rope);
  } else if (!type.is_null() && type != "default" && type != "mrope") {
    parameters.Refuse(type_key, "default, linear, llama3 and yarn are");
  }

  ReadSections(parameters, defaults, rope);
  config.Only("partial_rotary_factor", 1);
  parameters.Only("partial_rotary_factor", 1);
  for (const std::string& key : parameters.UnreadKeys()) parameters.Refuse(key);
  config.Adopt(section, parameters);
  return rope;
}

}  // namespace rankherd
