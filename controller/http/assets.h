// This file looks up the files of controller/http/dashboard/, which are embedded in the program.
#pragma once

#include <optional>
#include <string_view>

namespace rankherd {

std::optional<std::string_view> FindAsset(std::string_view name);

}  // namespace rankherd
