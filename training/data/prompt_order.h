// Which prompts each step trains on.
#pragma once

#include <cstdint>
#include <deque>
#include <vector>

#include "rankherd/stored/checkpoint.pb.h"

namespace rankherd {

// Goes through the data epoch after epoch, skipping nothing. A draw never has a prompt twice, even
// where it spans two epochs. The order depends only on the constructor's arguments.
class PromptOrder {
 public:
  PromptOrder(int prompts, int64_t seed, bool shuffle)
      : prompts_(prompts), seed_(seed), shuffle_(shuffle) {}

  // `count` is at most the number of prompts.
  std::vector<int> Next(int count);

  stored::DataPosition Position() const;
  // To that of an order with the same arguments.
  void Seek(const stored::DataPosition& position);

 private:
  std::deque<int> OrderOf(uint64_t epoch) const;

  const int prompts_;
  const uint64_t seed_;
  const bool shuffle_;
  // Of those that have begun.
  uint64_t epochs_ = 0;
  // So many of this epoch's prompts have been taken, or passed over for now.
  int reached_ = 0;
  std::deque<int> remaining_;
};

}  // namespace rankherd
