// This file finds stop strings in a response while it is being generated.
#pragma once

#include <algorithm>
#include <string>
#include <string_view>

namespace rankherd {

inline constexpr std::string_view kStopStringLimits = "at most 64 strings of 1 to 1,024 bytes each";

// Returns whether `stops` keeps to kStopStringLimits.
template <class Strings>
bool AreStopStrings(const Strings& stops) {
  return std::ssize(stops) <= 64 && std::ranges::all_of(stops, [](std::string_view stop) {
           return !stop.empty() && stop.size() <= 1024;
         });
}

// A StopStringFinder keeps the end of one response's text, since a stop string may span tokens.
class StopStringFinder {
 public:
  // Appends the text of the response's next token. Returns the stop string that is complete first,
  // or an empty string if none has appeared.
  template <class Strings>
  std::string_view Append(std::string_view text, const Strings& stops) {
    tail_ += text;
    std::string_view first;
    size_t first_end = std::string::npos;
    size_t longest = 0;
    for (const std::string_view stop : stops) {
      longest = std::max(longest, stop.size());
      const size_t start = tail_.find(stop);
      if (start == std::string::npos || start + stop.size() >= first_end) continue;
      first = stop;
      first_end = start + stop.size();
    }
    tail_.erase(0, tail_.size() - std::min(tail_.size(), longest));
    return first;
  }

 private:
  std::string tail_;
};

}  // namespace rankherd
