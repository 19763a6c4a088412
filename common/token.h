// The secret that every request must present. Whoever holds it can run code on the cluster.
#pragma once

#include <string>
#include <string_view>

#include "absl/status/statusor.h"

namespace rankherd {

// RANKHERD_TOKEN, else the contents of ~/.config/rankherd/token, which is made on first use.
absl::StatusOr<std::string> LoadToken();

// The value of an Authorization header.
std::string Bearer(std::string_view token);

// Takes the same time wherever the two differ.
bool Authorizes(std::string_view authorization, std::string_view token);

}  // namespace rankherd
