// Seeded, so that a failing case replays.
#pragma once

#include <random>

namespace rankherd {

class Dice {
 public:
  explicit Dice(int seed) : engine_(seed) {}

  // Both ends included.
  int Roll(int low, int high) { return low + static_cast<int>(engine_() % (high - low + 1)); }

 private:
  std::mt19937 engine_;
};

}  // namespace rankherd
