#include "common/version.h"

#include "absl/strings/str_cat.h"
#include "common/text.h"

namespace rankherd {

std::string_view Version() { return RANKHERD_VERSION; }

std::string FullVersion() { return absl::StrCat(Version(), ", commit ", SourceCommit()); }

std::string DescribeBuild(std::string_view full_version, int protocol) {
  return absl::StrCat("rankherd ", Clipped(full_version, 100), ", protocol ", protocol);
}

}  // namespace rankherd
