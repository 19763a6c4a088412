#include "worker/reward/builtin_rewards.h"

#include <array>
#include <optional>
#include <string>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"

namespace rankherd {
namespace {

// Returns the sign and digits of the text's final number, without commas, or nullopt if there is
// none.
std::optional<std::string> FinalNumber(std::string_view text) {
  // A minus counts as a sign only where it cannot be a subtraction, as it is in "9-4".
  static const LazyRE2 kNumber = {
      R"((?:\B(-)\$?)?((?:\d{1,3}(?:,\d{3})+\b|\d+)(?:\.\d+)?|\B\.\d+))"};
  const size_t marker = text.rfind("####");
  const bool marked = marker != std::string_view::npos;

  std::optional<std::string> last;
  std::array<absl::string_view, 3> match;
  for (size_t at = marked ? marker : 0;
       kNumber->Match(text, at, text.size(), RE2::UNANCHORED, match.data(), 3);) {
    last = absl::StrCat(match[1], absl::StrReplaceAll(match[2], {{",", ""}}));
    if (marked) break;
    at = match[0].data() - text.data() + match[0].size();
  }
  return last;
}

std::optional<double> ValueOf(const std::optional<std::string>& number) {
  double value = 0;
  return number && absl::SimpleAtod(*number, &value) ? std::optional(value) : std::nullopt;
}

// verl's strict method reads the last "#### NUMBER" within the response's last 300 characters.
std::optional<std::string> MarkedNumber(std::string_view response) {
  static const LazyRE2 kMarked = {"#### (-?[0-9.,]+)"};
  size_t start = response.size();
  for (int characters = 0; start > 0 && characters < 300;) {
    const bool continues_a_character = (response[--start] & 0xC0) == 0x80;
    characters += continues_a_character ? 0 : 1;
  }
  response.remove_prefix(start);
  std::optional<std::string> last;
  for (std::string_view number; RE2::FindAndConsume(&response, *kMarked, &number);)
    last = absl::StrReplaceAll(number, {{",", ""}});
  return last;
}

}  // namespace

bool IsExactMatch(std::string_view response, std::string_view answer) {
  return absl::StripAsciiWhitespace(response) == absl::StripAsciiWhitespace(answer);
}

bool IsGsm8kMatch(std::string_view response, std::string_view answer, bool strict) {
  const std::optional<std::string> expected = FinalNumber(answer);
  if (strict) return expected && MarkedNumber(response) == expected;
  return ValueOf(expected) && ValueOf(FinalNumber(response)) == ValueOf(expected);
}

bool IsRegexMatch(std::string_view response, std::string_view answer, const RE2& pattern) {
  if (!pattern.NamedCapturingGroups().contains("answer"))
    return RE2::PartialMatch(response, pattern);
  const std::optional<std::string> prediction = RegexPrediction(response, pattern);
  return prediction && IsExactMatch(*prediction, answer);
}

std::optional<std::string> Gsm8kPrediction(std::string_view response, bool strict) {
  if (strict) return MarkedNumber(response);
  const std::optional<double> value = ValueOf(FinalNumber(response));
  return value ? std::optional(absl::StrFormat("%.15g", *value)) : std::nullopt;
}

std::optional<std::string> RegexPrediction(std::string_view response, const RE2& pattern) {
  const auto named = pattern.NamedCapturingGroups().find("answer");
  if (named == pattern.NamedCapturingGroups().end()) return std::nullopt;
  std::vector<absl::string_view> groups(named->second + 1);
  if (!pattern.Match(response, 0, response.size(), RE2::UNANCHORED, groups.data(),
                     named->second + 1))
    return std::nullopt;
  return std::string(absl::StripAsciiWhitespace(groups.back()));
}

}  // namespace rankherd
