#include "common/text.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "absl/log/absl_check.h"
#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "google/protobuf/util/json_util.h"
#include "re2/re2.h"
#include "utf8_validity.h"

namespace rankherd {
namespace {

size_t EditDistance(std::string_view a, std::string_view b) {
  std::vector<size_t> row(b.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char letter : a) {
    size_t diagonal = row[0]++;
    for (size_t j = 1; j < row.size(); ++j) {
      const size_t replaced = diagonal + (letter == b[j - 1] ? 0 : 1);
      diagonal = row[j];
      row[j] = std::min({replaced, row[j] + 1, row[j - 1] + 1});
    }
  }
  return row.back();
}

}  // namespace

std::string ValidUtf8(std::string_view text) {
  std::string valid;
  while (true) {
    const size_t good = utf8_range::SpanStructurallyValid(text);
    valid += text.substr(0, good);
    if (good == text.size()) return valid;
    valid += "\uFFFD";
    text.remove_prefix(good + 1);
  }
}

std::string Printable(std::string_view text) {
  // This matches the C0 and C1 control characters, Unicode's line and paragraph separators, and the
  // bidirectional overrides.
  static constexpr LazyRE2 kControl = {
      R"(([\x00-\x08\x0b-\x1f\x7f-\x9f\x{2028}-\x{202e}\x{2066}-\x{2069}]))"};
  const std::string valid = ValidUtf8(text);
  std::string printable;
  std::string_view rest = valid;
  for (std::string_view control; RE2::PartialMatch(rest, *kControl, &control);) {
    const size_t before = control.data() - rest.data();
    printable.append(rest.substr(0, before));
    if (control != "\r") printable += absl::CHexEscape(control);
    rest.remove_prefix(before + control.size());
  }
  return printable.append(rest);
}

std::string OneLine(std::string_view text) {
  return absl::StrReplaceAll(Printable(text), {{"\n", "\\n"}, {"\t", "\\t"}});
}

bool IsPlainName(std::string_view name) {
  const auto plain = [](char c) {
    return absl::ascii_isalnum(c) || c == '.' || c == '_' || c == '-';
  };
  return !name.empty() && name.size() <= 100 && absl::ascii_isalnum(name.front()) &&
         std::ranges::all_of(name, plain);
}

std::optional<std::string> Nearest(std::string_view word,
                                   const std::vector<std::string>& candidates) {
  std::optional<std::string> nearest;
  size_t allowed = word.size() < 4 ? 1 : std::max<size_t>(2, word.size() / 4);
  for (const std::string& candidate : candidates) {
    const size_t distance = EditDistance(word, candidate);
    if (distance > allowed || (nearest && distance == allowed)) continue;
    nearest = candidate;
    allowed = distance;
  }
  return nearest;
}

std::string Count(int64_t count, std::string_view noun) {
  return absl::StrCat(count, " ", noun, count == 1 ? "" : "s");
}

std::string ListSome(const std::vector<std::string>& names) {
  constexpr size_t kShown = 3;
  if (names.size() < 2) return absl::StrJoin(names, "");
  const size_t shown = std::min(names.size() - 1, kShown);
  return absl::StrCat(
      absl::StrJoin(names.begin(), names.begin() + shown, ", "), " and ",
      names.size() == shown + 1 ? names.back() : absl::StrCat(names.size() - shown, " more"));
}

std::string ListNodes(const std::vector<std::string>& names) {
  return absl::StrCat(names.size() == 1 ? "node " : "nodes ", ListSome(names));
}

std::string Clipped(std::string_view text, size_t max_bytes) {
  if (text.size() <= max_bytes) return std::string(text);
  while (max_bytes > 0 && (text[max_bytes] & 0xC0) == 0x80) --max_bytes;
  return absl::StrCat(text.substr(0, max_bytes), "…");
}

std::string Timestamp(absl::Time time) {
  return absl::FormatTime("%Y-%m-%dT%H:%M:%E3SZ", time, absl::UTCTimeZone());
}

std::string Bytes(double bytes) {
  if (bytes < 1024) return Count(static_cast<int64_t>(bytes), "byte");
  constexpr std::string_view kPrefixes = "KMGTPE";
  const int power = std::min<int>(std::ilogb(bytes) / 10, kPrefixes.size());
  return absl::StrFormat("%.1f %ciB", std::ldexp(bytes, -10 * power), kPrefixes[power - 1]);
}

std::string Rounded(absl::Duration duration) {
  if (duration < absl::Seconds(10))
    return absl::StrFormat("%.1fs", absl::ToDoubleSeconds(duration));
  return absl::FormatDuration(absl::Trunc(duration, absl::Seconds(1)));
}

std::string ToJson(const google::protobuf::Message& message) {
  google::protobuf::util::JsonPrintOptions options;
  options.preserve_proto_field_names = true;
  options.always_print_fields_with_no_presence = true;
  std::string json;
  ABSL_CHECK_OK(google::protobuf::util::MessageToJsonString(message, &json, options));
  return json;
}

}  // namespace rankherd
