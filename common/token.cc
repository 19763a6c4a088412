#include "common/token.h"

#include <fcntl.h>
#include <sys/random.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "common/file.h"
#include "common/process.h"
#include "common/status.h"

namespace rankherd {
namespace {

absl::Status CreateTokenFile(const fs::path& path) {
  std::string secret(32, '\0');
  if (getentropy(secret.data(), secret.size()) != 0)
    return absl::ErrnoToStatus(errno, "getentropy");
  RH_TRY(MakeFolders(path.parent_path()));
  const fs::path draft = absl::StrCat(path.string(), ".", getpid());
  RH_ASSIGN(const File file, File::Open(draft, O_WRONLY | O_CREAT | O_TRUNC, 0600));
  RH_TRY(file.Write(absl::BytesToHexString(secret) + "\n"));
  // Unlike a rename, a link lets the first of several simultaneous starts win.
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

std::string Bearer(std::string_view token) { return absl::StrCat("Bearer ", token); }

bool Authorizes(std::string_view authorization, std::string_view token) {
  const std::string expected = Bearer(token);
  if (authorization.size() != expected.size()) return false;
  volatile int difference = 0;  // Volatile, so that the loop is not cut short.
  for (size_t i = 0; i < expected.size(); ++i) {
    difference = difference | (authorization[i] ^ expected[i]);
  }
  return difference == 0;
}

}  // namespace rankherd
