#include "common/rpc/token.h"

#include <fcntl.h>
#include <openssl/crypto.h>
#include <openssl/hmac.h>
#include <sys/random.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>

#include "absl/log/absl_check.h"
#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "common/file.h"
#include "common/os/process.h"
#include "common/status.h"

namespace rankherd {
namespace {

absl::Status CreateTokenFile(const fs::path& path) {
  RH_TRY(MakeFolders(path.parent_path()));
  const fs::path draft = absl::StrCat(path.string(), ".", getpid());
  RH_ASSIGN(const File file, File::Open(draft, O_WRONLY | O_CREAT | O_TRUNC, 0600));
  RH_TRY(file.Write(RandomSecret() + "\n"));
  // Unlike rename(), link() fails if the file exists. If several processes start at once, all of
  // them therefore use the first one's token.
  const int error = link(draft.c_str(), path.c_str()) == 0 ? 0 : errno;
  unlink(draft.c_str());
  if (error == 0 || error == EEXIST) return absl::OkStatus();
  return absl::ErrnoToStatus(error, absl::StrCat("cannot create ", path.string()));
}

absl::StatusOr<std::string> CheckedToken(std::string_view text, std::string_view source) {
  const std::string_view token = absl::StripAsciiWhitespace(text);
  if (token.empty() || !std::ranges::all_of(token, absl::ascii_isgraph)) {
    return Invalid("the token in ", source, " must be printable ASCII without spaces");
  }
  return std::string(token);
}

}  // namespace

absl::StatusOr<std::string> LoadToken() {
  if (const auto token = GetEnv("RANKHERD_TOKEN")) return CheckedToken(*token, "RANKHERD_TOKEN");
  auto config = GetEnv("XDG_CONFIG_HOME");
  if (const auto home = GetEnv("HOME"); !config && home) config = *home + "/.config";
  if (!config) return Invalid("there is no home folder to keep a token in; set RANKHERD_TOKEN");
  const fs::path path = fs::path(*config) / "rankherd/token";
  if (!Exists(path)) RH_TRY(CreateTokenFile(path));
  RH_ASSIGN(const std::string contents, ReadFile(path, 4096));
  return CheckedToken(contents, path.string());
}

std::string RandomSecret() {
  std::string secret(32, '\0');
  ABSL_CHECK_EQ(getentropy(secret.data(), secret.size()), 0);
  return absl::BytesToHexString(secret);
}

std::string DeriveKey(std::string_view token, std::string_view salt) {
  std::array<unsigned char, 32> digest{};
  ABSL_CHECK(HMAC(EVP_sha256(), token.data(), static_cast<int>(token.size()),
                  reinterpret_cast<const unsigned char*>(salt.data()), salt.size(), digest.data(),
                  nullptr) != nullptr);
  return absl::BytesToHexString({reinterpret_cast<const char*>(digest.data()), digest.size()});
}

std::string Bearer(std::string_view token) { return absl::StrCat("Bearer ", token); }

bool Authorizes(std::string_view authorization, std::string_view token) {
  // Compare digests, because their length is fixed and so reveals nothing about the token's length.
  const std::string given = DeriveKey(token, authorization);
  const std::string expected = DeriveKey(token, Bearer(token));
  return CRYPTO_memcmp(given.data(), expected.data(), expected.size()) == 0;
}

}  // namespace rankherd
