// This file manages the bearer token that every request must present. Anyone who holds the token
// can run code on the cluster.
#pragma once

#include <string>
#include <string_view>

#include "absl/status/statusor.h"

namespace rankherd {

// Returns RANKHERD_TOKEN if it is set, and otherwise the contents of rankherd/token under
// $XDG_CONFIG_HOME, which defaults to ~/.config. That file is created on first use.
absl::StatusOr<std::string> LoadToken();

// Returns 256 cryptographically random bits, as 64 hexadecimal digits.
std::string RandomSecret();

// Returns the HMAC-SHA256 of `salt` under `token`, as a key for lesser privileges. The token cannot
// be recovered from the key.
std::string DeriveKey(std::string_view token, std::string_view salt);

// Returns the value of an Authorization header that presents `token`.
std::string Bearer(std::string_view token);

// Returns whether an Authorization header presents `token`. The comparison takes constant time, so
// its timing does not reveal the token or the token's length.
bool Authorizes(std::string_view authorization, std::string_view token);

}  // namespace rankherd
