// This file is the terminal of `rankherd chat`.
#pragma once

#include <string>

#include "absl/status/status.h"

namespace rankherd {

// Sends each line of the standard input to the server at the base URL `url`, as the user's next
// message, and prints each reply as it comes. It returns at the end of the input.
absl::Status Chat(const std::string& url, const std::string& token);

}  // namespace rankherd
