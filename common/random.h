// This file is a counter-based random number generator. A value depends only on its coordinates,
// and never on what was drawn before.
#pragma once

#include <cstdint>
#include <initializer_list>

namespace rankherd {

// Hashes the coordinates to 64 well-mixed bits, with SplitMix64's finalizer. Runs are reproduced
// from these values, so the function must never change.
constexpr uint64_t RandomBits(std::initializer_list<uint64_t> coordinates) {
  uint64_t state = 0;
  for (const uint64_t coordinate : coordinates) {
    state = (state ^ coordinate) + 0x9e3779b97f4a7c15;
    state = (state ^ (state >> 30)) * 0xbf58476d1ce4e5b9;
    state = (state ^ (state >> 27)) * 0x94d049bb133111eb;
    state ^= state >> 31;
  }
  return state;
}

// Returns a number that is uniformly distributed in [0, 1).
constexpr double RandomUnit(std::initializer_list<uint64_t> coordinates) {
  return static_cast<double>(RandomBits(coordinates) >> 11) * 0x1p-53;
}

}  // namespace rankherd
