// This file defines the plain data that a training job's driver exchanges with the built-in actors.
#pragma once

#include <cmath>
#include <cstdint>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <vector>

namespace rankherd {

// A PromptImage is an image in a prompt, already resized for the model. Each of its tokens covers a
// square of pixels, whose side is the model's patch size times its merge size.
struct PromptImage {
  bool operator==(const PromptImage&) const = default;

  // The image replaces `rows` x `columns` image tokens, which begin at this index in the prompt.
  int start = 0;
  int rows = 0;
  int columns = 0;
  // The RGB pixels in row-major order, with three bytes for each pixel.
  std::string pixels = {};
};

// A Demonstration is a sequence for supervised fine-tuning. Its mask is true for each token to
// train on, which the first token never is.
struct Demonstration {
  std::vector<int32_t> tokens;
  std::vector<bool> mask;
};

struct Prompt {
  // The prompt's row in the dataset. Rows count from 0, and the count continues across files.
  int row = 0;
  // The prompt's tokens, after the chat template has been applied.
  std::vector<int32_t> tokens = {};
  // The expected answer, which the built-in rewards compare with.
  std::string answer = {};
  // The value of the row's `data_source` column.
  std::string source = {};
  // The dataset row as JSON, which is passed to Python rewards.
  std::string context_json = {};
  // The prompt's images, in the order in which their tokens appear.
  std::vector<PromptImage> images = {};
  // With `algorithm: sft`, a row has only its number and these. It has several if the chat template
  // rewrites earlier turns of a conversation.
  std::vector<Demonstration> demonstrations = {};
};

// A VersionSpan is a run of consecutive tokens that one version of the weights sampled. A version
// is the number of updates that the weights have had.
struct VersionSpan {
  int64_t version = 0;
  int tokens = 0;
};

struct Episode;

struct Completion {
  enum class Finish : uint8_t { kLength, kStopToken, kStopString };

  // Returns the reason why the completion ended.
  Finish finish() const {
    if (stopped) return Finish::kStopToken;
    return stop_string.empty() ? Finish::kLength : Finish::kStopString;
  }

  // The index of this completion's prompt among the prompts of the request.
  int prompt = 0;
  // The index of this completion among the completions of its prompt.
  int number = 0;
  // The version of the weights that sampled the first token. No later token has an older one.
  int64_t weight_version = 0;
  // The sampled tokens, including the stop token or the stop string if there was one.
  std::vector<int32_t> tokens = {};
  std::vector<float> logprobs = {};
  // Whether the last token is a stop token, such as the model's end-of-sequence token.
  bool stopped = false;
  // The string of Sampling::stop that ended the completion, or empty if none did.
  std::string stop_string = {};
  // The versions of all tokens, in order. There are several only after Rollout::SyncInFlight().
  std::vector<VersionSpan> versions = {};
  // The number of prompt tokens that came from the prefix cache, or from another completion.
  int cached_tokens = 0;
  // This is set by Rollout::RunEpisodes(). The fields above then cover all that the policy sampled
  // in the episode, in the order of the targets of its sequences. See episode.h.
  std::shared_ptr<const Episode> episode = nullptr;
};

struct Score {
  bool scored() const { return std::isfinite(total); }

  // The weighted sum of the job's rewards, or NaN if the response has no score.
  double total = NAN;
  // Each reward's own score under the reward's name, and any other values that the reward returned
  // under "NAME/KEY".
  std::map<std::string, double> figures = {};
  // The error message if a reward failed on this response, and `max_failures` allowed the failure.
  std::string failure = {};
  // The decoded response as the rewards received it, or the last reply of an episode.
  std::string text = {};
  // Any texts that the rewards returned, such as a judge's reasons, under "NAME/KEY".
  std::map<std::string, std::string> notes = {};
};

// A SampleView is a short way to write a Sequence (see sequence.h) that has one response, one
// weight and one advantage. It does not own its data. If adjacent samples point to the same memory
// in `prompt` and `images`, their prompt is computed only once.
struct SampleView {
  std::span<const int32_t> prompt;
  std::span<const int32_t> response;
  // The loss weight of each response token. It must already include the loss's normalization, such
  // as 1 / the number of tokens in the batch.
  float weight = 0;
  float advantage = 0;
  // Each of the next three spans has one value per response token, or is empty in all samples.
  std::span<const float> old_logprobs = {};
  std::span<const float> ref_logprobs = {};
  std::span<const float> rollout_logprobs = {};
  // The images of the prompt.
  std::span<const PromptImage> images = {};
};

}  // namespace rankherd
