// The plain data that goes between a training job's driver and the built-in actors.
#pragma once

#include <cmath>
#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <vector>

namespace rankherd {

// An image of a prompt, scaled as the model is to see it. Each of its tokens covers a square, whose
// side is the model's patch size times its merge size.
struct PromptImage {
  // It takes the place of rows x columns image tokens, from this index in the prompt on.
  int start = 0;
  int rows = 0;
  int columns = 0;
  // Three bytes a pixel, red first, line after line.
  std::string pixels = {};
};

struct Prompt {
  // In the data, from 0, and counting on from file to file.
  int row = 0;
  // After the chat template.
  std::vector<int32_t> tokens = {};
  // For the built-in rewards.
  std::string answer = {};
  // Its `data_source`.
  std::string source = {};
  // The row, for Python rewards.
  std::string context_json = {};
  // In the order of their tokens.
  std::vector<PromptImage> images = {};
};

struct Completion {
  // An index into the prompts of its request.
  int prompt = 0;
  // Among that prompt's completions.
  int number = 0;
  // The count of updates behind the weights that drew it.
  int64_t weight_version = 0;
  // With the stop token, if one was drawn.
  std::vector<int32_t> tokens = {};
  std::vector<float> logprobs = {};
  bool stopped = false;
};

struct Score {
  bool scored() const { return std::isfinite(total); }

  // The weighted sum of the job's rewards. NaN if the response is unscored.
  double total = NAN;
  // Each reward's own score under its name, and as "NAME/KEY" whatever else it returned.
  std::map<std::string, double> figures = {};
  // How a reward failed on it, within its `max_failures`.
  std::string failure = {};
  // The response as the rewards read it.
  std::string text = {};
};

// One sample as a model is to see it. Neighbours whose `prompt` and `images` are the same spans
// share their computation.
struct SampleView {
  std::span<const int32_t> prompt;
  std::span<const int32_t> response;
  // The loss weight of each response token, with any denominator applied.
  float weight = 0;
  float advantage = 0;
  // For each response token, or empty in all samples.
  std::span<const float> old_logprobs = {};
  std::span<const float> ref_logprobs = {};
  std::span<const float> rollout_logprobs = {};
  // Those of the prompt.
  std::span<const PromptImage> images = {};
};

}  // namespace rankherd
