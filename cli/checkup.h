// The lines of `rankherd doctor`, some of which its command prints and some its driver.
#pragma once

#include <string_view>

namespace rankherd {

inline constexpr std::string_view kDoctorDriver = "rankherd-doctor";
// For which the command reserves slots.
inline constexpr std::string_view kDoctorGang = "examiner";

// Each line starts with one of these.
inline constexpr std::string_view kCheckPassed = "ok    ";
inline constexpr std::string_view kCheckWarns = "warn  ";
inline constexpr std::string_view kCheckFailed = "FAIL  ";
inline constexpr std::string_view kCheckSkipped = "skip  ";

}  // namespace rankherd
