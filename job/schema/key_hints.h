// What a user may have meant by a key that a job does not have.

#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "job/settings.h"

namespace rankherd {

// `entry` is unknown in the section `parent`, which is empty for the top level. Returns our key for
// it, if it or a key inside it is one of verl's, TRL's or NeMo-RL's, or is ours but misplaced or
// misspelt.
std::optional<std::string> KeyMeantBy(const Setting& entry, std::string_view parent);

}  // namespace rankherd
