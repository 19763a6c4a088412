// PromptOrder decides which prompts each step trains on.
#pragma once

#include <cstdint>
#include <deque>
#include <vector>

#include "rankherd/stored/checkpoint.pb.h"

namespace rankherd {

// A PromptOrder goes through the data epoch after epoch, and skips no prompt. One call of Next()
// never returns a prompt twice, even if the call spans two epochs. The order depends only on the
// constructor's arguments.
class PromptOrder {
 public:
  PromptOrder(int prompts, int64_t seed, bool shuffle)
      : prompts_(prompts), seed_(seed), shuffle_(shuffle) {}

  // Returns the indices of the next `count` prompts. `count` must not exceed the number of prompts.
  std::vector<int> Next(int count);
  // Returns what Next() would, without moving on.
  std::vector<int> Peek(int count) const;

  // Returns how many prompts Next() has returned in all, less those that it will return again.
  int64_t drawn() const;

  // `unfinished` lists prompts that Next() has returned, and should return again after a Seek().
  stored::DataPosition Position(const std::vector<int>& unfinished = {}) const;
  // Restores a position that came from a PromptOrder with the same constructor arguments.
  void Seek(const stored::DataPosition& position);

 private:
  std::deque<int> OrderOf(uint64_t epoch) const;

  const int prompts_;
  const uint64_t seed_;
  const bool shuffle_;
  // The number of epochs that have begun.
  uint64_t epochs_ = 0;
  // The number of this epoch's prompts that have been either taken or postponed. A prompt is
  // postponed if the same call of Next() already took it from the previous epoch.
  int reached_ = 0;
  std::deque<int> remaining_;
  // The unfinished prompts of the position that Seek() restored. They come before all others.
  std::deque<int> returned_;
};

}  // namespace rankherd
