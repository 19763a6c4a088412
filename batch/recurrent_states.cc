#include "batch/recurrent_states.h"

#include <utility>

namespace rankherd {

void RecurrentStates::Leave(std::optional<int32_t> slot) {
  if (slot) slots_.Release(*slot, /*spent=*/!states_[*slot].keep);
}

void RecurrentStates::Adopt(int32_t slot, std::optional<int32_t>& own) {
  // A state that one sequence has found in the cache may well be wanted by another.
  if (slots_.holders(slot) == 0) states_[slot].keep = true;
  slots_.Hold(slot);
  Leave(std::exchange(own, slot));
}

std::optional<Fork> RecurrentStates::Advance(const TreePlace& end, bool keep,
                                             std::optional<int32_t>& own) {
  const bool in_place =
      own && slots_.holders(*own) == 1 && (!states_[*own].keep || slots_.available() == 0);
  const int32_t slot = in_place ? *own : slots_.Take();
  std::optional<Fork> fork;
  if (!in_place) {
    fork = {own, slot};
    Leave(std::exchange(own, slot));
  }
  slots_.Place(slot, end);
  states_.resize(slots_.size());
  states_[slot] = {pass_, keep};
  return fork;
}

void RecurrentStates::Release(std::optional<int32_t>& own) {
  if (const auto slot = std::exchange(own, std::nullopt)) slots_.Release(*slot, /*spent=*/false);
}

}  // namespace rankherd
