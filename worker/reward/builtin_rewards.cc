#include "worker/reward/builtin_rewards.h"

#include <array>
#include <optional>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_replace.h"

namespace rankherd {
namespace {

std::optional<double> FinalNumber(std::string_view text, bool needs_marker) {
  // A minus counts as a sign only where it cannot be a subtraction, as it is in "9-4".
  static const LazyRE2 kNumber = {
      R"((?:\B(-)\$?)?((?:\d{1,3}(?:,\d{3})+\b|\d+)(?:\.\d+)?|\B\.\d+))"};
  const size_t marker = text.rfind("####");
  const bool marked = marker != std::string_view::npos;
  if (!marked && needs_marker) return std::nullopt;

  std::optional<double> last;
  std::array<absl::string_view, 3> match;
  for (size_t at = marked ? marker : 0;
       kNumber->Match(text, at, text.size(), RE2::UNANCHORED, match.data(), 3);) {
    double magnitude = 0;
    if (absl::SimpleAtod(absl::StrReplaceAll(match[2], {{",", ""}}), &magnitude)) {
      last = match[1].empty() ? magnitude : -magnitude;
    }
    if (marked) break;
    at = match[0].data() - text.data() + match[0].size();
  }
  return last;
}

}  // namespace

bool IsExactMatch(std::string_view response, std::string_view answer) {
  return absl::StripAsciiWhitespace(response) == absl::StripAsciiWhitespace(answer);
}

bool IsGsm8kMatch(std::string_view response, std::string_view answer, bool strict) {
  const std::optional<double> given = FinalNumber(response, strict);
  return given && given == FinalNumber(answer, false);
}

bool IsRegexMatch(std::string_view response, std::string_view answer, const RE2& pattern) {
  const auto named = pattern.NamedCapturingGroups().find("answer");
  if (named == pattern.NamedCapturingGroups().end()) return RE2::PartialMatch(response, pattern);
  std::vector<absl::string_view> groups(named->second + 1);
  return pattern.Match(response, 0, response.size(), RE2::UNANCHORED, groups.data(),
                       named->second + 1) &&
         IsExactMatch(groups.back(), answer);
}

}  // namespace rankherd
