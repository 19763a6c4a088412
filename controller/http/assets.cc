#include "controller/http/assets.h"

#include <map>

namespace rankherd {

std::optional<std::string_view> FindAsset(std::string_view name) {
  static const std::map<std::string_view, std::string_view> assets = {
#include "assets.inc"
  };
  const auto found = assets.find(name);
  return found == assets.end() ? std::nullopt : std::optional(found->second);
}

}  // namespace rankherd
