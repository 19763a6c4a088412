// Text in aligned columns.
#pragma once

#include <string>
#include <vector>

namespace rankherd {

// By row. No row is longer than the first.
using Table = std::vector<std::vector<std::string>>;

std::string RenderTable(Table rows);

}  // namespace rankherd
