// Which prompts each step trains on.
#pragma once

#include <cstdint>
#include <deque>
#include <vector>

namespace rankherd {

// Goes through the data epoch after epoch, skipping nothing. A step never has a prompt twice, even
// where it spans two epochs. The order depends only on the constructor's arguments.
class PromptOrder {
 public:
  PromptOrder(int prompts, int64_t seed, bool shuffle)
      : prompts_(prompts), seed_(seed), shuffle_(shuffle) {}

  // `count` is at most the number of prompts.
  std::vector<int> Next(int count);

 private:
  void StartEpoch();

  const int prompts_;
  const uint64_t seed_;
  const bool shuffle_;
  uint64_t epoch_ = 0;
  std::deque<int> remaining_;
};

}  // namespace rankherd
