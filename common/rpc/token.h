// The secret that every request must present. Whoever holds it can run code on the cluster.
#pragma once

#include <string>
#include <string_view>

#include "absl/status/statusor.h"

namespace rankherd {

// RANKHERD_TOKEN, else the contents of ~/.config/rankherd/token, which is made on first use.
absl::StatusOr<std::string> LoadToken();

// 64 hexadecimal digits that nobody can guess.
std::string RandomSecret();

// A lesser secret, from which the token cannot be found. It changes with either argument.
std::string DeriveKey(std::string_view token, std::string_view salt);

// The value of an Authorization header.
std::string Bearer(std::string_view token);

// The time that it takes tells nothing of the token, not even its length.
bool Authorizes(std::string_view authorization, std::string_view token);

}  // namespace rankherd
