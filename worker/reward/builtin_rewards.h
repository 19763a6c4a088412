// The rewards that need no code from the user. Each gives 1 or 0.
#pragma once

#include <string_view>

#include "re2/re2.h"

namespace rankherd {

// The two are equal, apart from white space at their ends.
bool IsExactMatch(std::string_view response, std::string_view answer);

// The final numbers are equal. A text's final number is the first after its last "####", or else
// its last. With `strict`, the response is read and compared as by verl's strict method.
bool IsGsm8kMatch(std::string_view response, std::string_view answer, bool strict);

// The pattern is found in the response. If it has a group named `answer`, that must equal the
// answer.
bool IsRegexMatch(std::string_view response, std::string_view answer, const RE2& pattern);

}  // namespace rankherd
