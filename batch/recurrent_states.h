// RecurrentStates assigns the slots in which recurrent layers keep the states of sequences.
//
// A state sums up all tokens before one place in the prefix cache's tree, and any sequence that has
// come to that place can use it. A pass updates a state in place if only one sequence needs it, and
// otherwise forks it first. So the samples of a prompt share one prefill, and a conversation or a
// preempted sequence goes on from where it stopped, unless that state has been evicted.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "batch/slot_pool.h"

namespace rankherd {

// A Fork fills the slot `to` before a pass: with a copy of `from`, or with zeros if that is unset.
struct Fork {
  std::optional<int32_t> from;
  int32_t to;
};

// In these methods, `own` is the slot of one sequence. It is unset at the sequence's start.
class RecurrentStates {
 public:
  explicit RecurrentStates(int64_t capacity) : slots_(capacity) {}

  SlotPool& slots() { return slots_; }
  const SlotPool& slots() const { return slots_; }

  void BeginPass() { ++pass_; }
  // Returns whether the pass that is being planned computes the state. No span of that pass can
  // then start from it.
  bool IsPending(std::optional<int32_t> own) const { return own && states_[*own].pass == pass_; }

  // Makes `own` the state in `slot`.
  void Adopt(int32_t slot, std::optional<int32_t>& own);
  // Plans that the pass takes the sequence's state to `end`. With `keep`, that state stays in the
  // cache when the sequence goes on. Fewer other sequences than slots may hold a state.
  std::optional<Fork> Advance(const TreePlace& end, bool keep, std::optional<int32_t>& own);
  void Release(std::optional<int32_t>& own);

 private:
  struct State {
    int64_t pass = 0;
    bool keep = false;
  };

  void Leave(std::optional<int32_t> slot);

  SlotPool slots_;
  std::vector<State> states_;
  int64_t pass_ = 0;
};

}  // namespace rankherd
