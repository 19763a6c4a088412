// The files of controller/dashboard/, which are built into the program.
#pragma once

#include <optional>
#include <string_view>

namespace rankherd {

std::optional<std::string_view> FindAsset(std::string_view name);

}  // namespace rankherd
