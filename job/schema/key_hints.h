// This file suggests the job key that a user may have meant by an unknown key.

#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "job/settings.h"

namespace rankherd {

// Returns the rankherd key that the unknown `entry` probably stands for. `parent` is the entry's
// section, and is empty at the top level. There is a suggestion if the entry, or a key inside it,
// is a key of verl, TRL or NeMo-RL, or is a rankherd key that is misplaced or misspelt.
std::optional<std::string> KeyMeantBy(const Setting& entry, std::string_view parent);

}  // namespace rankherd
