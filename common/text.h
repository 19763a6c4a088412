// Small conversions of text for messages and files.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/time/time.h"
#include "google/protobuf/message.h"

namespace rankherd {

// `text` with U+FFFD for each byte that is not UTF-8, as protobuf's strings must be valid.
std::string ValidUtf8(std::string_view text);

// `text` with an escape such as \x1b for each character that a terminal would obey, apart from
// newline and tab. Carriage returns are left out.
std::string Printable(std::string_view text);
// The same with escapes for newline and tab too.
std::string OneLine(std::string_view text);

// Whether `name` has 1 to 100 letters, digits, '.', '_' or '-', and starts with a letter or digit.
// Such a name is safe in a path.
bool IsPlainName(std::string_view name);

// The candidate that `word` is most likely a misspelling of, if any is close enough.
std::optional<std::string> Nearest(std::string_view word,
                                   const std::vector<std::string>& candidates);

// "1 slot", "2 slots".
std::string Count(int64_t count, std::string_view noun);

// "n0", "n0 and n1", "n0, n1, n2 and 5 more".
std::string ListSome(const std::vector<std::string>& names);

// "node n0", "nodes n0 and n1".
std::string ListNodes(const std::vector<std::string>& names);

// At most `max_bytes` of `text`, and then "…" if there was more. No character is cut in two.
std::string Clipped(std::string_view text, size_t max_bytes);

// "2026-01-02T03:04:05.678Z".
std::string Timestamp(absl::Time time);

// "512 bytes", "1.5 GiB".
std::string Bytes(double bytes);

// "0.4s", "12s", "15m3s".
std::string Rounded(absl::Duration duration);

// One line, with the field names of the .proto file and with zero values.
std::string ToJson(const google::protobuf::Message& message);

}  // namespace rankherd
