// This file formats and sanitizes text for messages and files.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/time/time.h"
#include "google/protobuf/message.h"

namespace rankherd {

// Returns `text` with each byte that is not valid UTF-8 replaced by U+FFFD. Protobuf requires its
// strings to be valid UTF-8.
std::string ValidUtf8(std::string_view text);

// Returns `text` in a form that is safe to print on a terminal. Control characters become escapes
// such as \x1b, except that newlines and tabs are kept and carriage returns are removed.
std::string Printable(std::string_view text);
// Works like Printable(), but also escapes newlines and tabs.
std::string OneLine(std::string_view text);

// Returns whether `name` has 1 to 100 letters, digits, '.', '_' or '-', and starts with a letter or
// a digit. Such a name is safe to use in a path.
bool IsPlainName(std::string_view name);

// Returns the candidate with the smallest edit distance to `word`, for a "did you mean" hint. It
// returns nullopt if no candidate is close enough.
std::optional<std::string> Nearest(std::string_view word,
                                   const std::vector<std::string>& candidates);

// Returns the count with its noun in singular or plural, as in "1 slot" or "2 slots".
std::string Count(int64_t count, std::string_view noun);

// Returns a short list such as "n0", "n0 and n1" or "n0, n1, n2 and 5 more".
std::string ListSome(const std::vector<std::string>& names);

// Returns a phrase such as "node n0" or "nodes n0 and n1".
std::string ListNodes(const std::vector<std::string>& names);

// Returns at most `max_bytes` of `text`, followed by "…" if it was truncated. It never splits a
// UTF-8 character.
std::string Clipped(std::string_view text, size_t max_bytes);

// Formats a time in UTC, as in "2026-01-02T03:04:05.678Z".
std::string Timestamp(absl::Time time);

// Formats a size, as in "512 bytes" or "1.5 GiB".
std::string Bytes(double bytes);

// Formats a duration with little precision, as in "0.4s", "12s" or "15m3s".
std::string Rounded(absl::Duration duration);

// Returns the message as one line of JSON. It uses the field names of the .proto file, and includes
// fields that have their zero value.
std::string ToJson(const google::protobuf::Message& message);

}  // namespace rankherd
