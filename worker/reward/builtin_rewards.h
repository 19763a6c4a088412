// This file has the built-in rewards, which need no code from the user. A match scores 1, and
// anything else scores 0.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "re2/re2.h"

namespace rankherd {

// Returns whether the response equals the answer, ignoring leading and trailing whitespace.
bool IsExactMatch(std::string_view response, std::string_view answer);

// Returns whether the response and the answer have the same final number. A text's final number is
// the first one after its last "####", or its last number if it has no "####". With `strict`, the
// response is parsed and compared as verl's strict method does.
bool IsGsm8kMatch(std::string_view response, std::string_view answer, bool strict);

// Returns whether `pattern` is found in the response. If the pattern has a group named `answer`,
// the text that the group captures must also equal the answer.
bool IsRegexMatch(std::string_view response, std::string_view answer, const RE2& pattern);

// These two return what the functions above take for the response's answer, if it has one.
std::optional<std::string> Gsm8kPrediction(std::string_view response, bool strict);
std::optional<std::string> RegexPrediction(std::string_view response, const RE2& pattern);

}  // namespace rankherd
