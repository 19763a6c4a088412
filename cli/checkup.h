// This file holds the constants that the `rankherd doctor` command shares with its driver program,
// since both print lines of the report.
#pragma once

#include <string_view>

namespace rankherd {

inline constexpr std::string_view kDoctorDriver = "rankherd-doctor";
// The name of the gang for which the command reserves slots, and which the driver spawns.
inline constexpr std::string_view kDoctorGang = "examiner";

// Each line of the doctor's report starts with one of these verdicts.
inline constexpr std::string_view kCheckPassed = "ok    ";
inline constexpr std::string_view kCheckWarns = "warn  ";
inline constexpr std::string_view kCheckFailed = "FAIL  ";
inline constexpr std::string_view kCheckSkipped = "skip  ";

}  // namespace rankherd
