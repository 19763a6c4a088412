// This file formats text in aligned columns.
#pragma once

#include <string>
#include <vector>

namespace rankherd {

// A table is a list of rows. No row may have more cells than the first.
using Table = std::vector<std::vector<std::string>>;

std::string RenderTable(Table rows);

}  // namespace rankherd
