// Requests for the generation engine, and checks of their completions.
#pragma once

#include <algorithm>
#include <vector>

#include "rankherd/wire/rollout.pb.h"
#include "tests/support/testing.h"

namespace rankherd {

using Requests = std::vector<wire::GenerationRequest>;

// The prompts have 9, 1 and 23 tokens, and each id is an index. There are so many stop tokens that
// sequences end at different times.
inline Requests RaggedRequests(int samples) {
  Requests requests;
  Dice dice(0);
  for (const int length : {9, 1, 23}) {
    wire::GenerationRequest& request = requests.emplace_back();
    request.set_id(std::ssize(requests) - 1);
    for (int i = 0; i < length; ++i) request.add_tokens(dice.Roll(0, 299));
    for (int i = 1; i <= samples; ++i) request.add_random_streams(request.id() * samples + i);
    wire::Sampling& sampling = *request.mutable_sampling();
    sampling.set_max_new_tokens(12);
    sampling.set_temperature(0.6);
    sampling.set_top_p(1);
    for (int token = 0; token < 30; ++token) sampling.add_stop_tokens(token);
  }
  return requests;
}

inline wire::StepRequest StepWith(const Requests& requests, int max_passes = 1 << 30) {
  wire::StepRequest step;
  step.mutable_add()->Add(requests.begin(), requests.end());
  step.set_max_passes(max_passes);
  return step;
}

// Returns the completions in the order of their requests' ids, and expects no failure.
inline std::vector<wire::Completion> CompletionsOf(const std::vector<wire::StepReply>& replies) {
  std::vector<wire::Completion> all;
  for (const wire::StepReply& reply : replies) {
    for (const wire::StepReply::Failure& failure : reply.failures())
      ADD_FAILURE() << failure.cause();
    all.insert(all.end(), reply.completions().begin(), reply.completions().end());
  }
  std::ranges::sort(all, {},
                    [](const auto& one) { return std::pair(one.request(), one.sample()); });
  return all;
}

inline void ExpectSameCompletions(const std::vector<wire::Completion>& found,
                                  const std::vector<wire::Completion>& truth) {
  ASSERT_EQ(found.size(), truth.size());
  for (size_t i = 0; i < truth.size(); ++i) {
    EXPECT_THAT(found[i].tokens(), testing::ElementsAreArray(truth[i].tokens()));
    EXPECT_THAT(found[i].logprobs(),
                testing::Pointwise(testing::FloatNear(1e-4), truth[i].logprobs()));
  }
}

}  // namespace rankherd
