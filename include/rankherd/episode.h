// This file defines Episode, which is a sample of several turns, with the job's tools, environment
// or program between them.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "rankherd/sequence.h"

namespace rankherd {

struct Episode {
  // The sequences have their masks and `rollout_logprobs`. There are several if the history was
  // rewritten, and none if the episode ended before its first turn.
  std::vector<Sequence> sequences = {};
  // The conversation as a JSON list of messages. For a program, it is that of the last request.
  std::string messages_json = {};
  // The text of the model's last reply.
  std::string reply = {};
  // What Python rewards and reward models are told of the episode.
  std::string context_json = {};
  // The number of tokens that count against rollout.max_new_tokens.
  int length = 0;
  // The number of tokens that the model read at the start of its turns, summed over those turns.
  int64_t prompt_tokens = 0;
  int turns = 0;
  int tool_calls = 0;
  // The number of calls that raised an exception, or that named no tool.
  int tool_errors = 0;
  // The reward that the environment or the program gave, and its name in metrics.
  std::optional<double> reward = {};
  std::string reward_name = {};
  // The error message if the episode failed, and episode.max_failures allowed the failure.
  std::string failure = {};
};

}  // namespace rankherd
