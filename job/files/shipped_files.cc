#include "job/files/shipped_files.h"

#include <algorithm>
#include <map>

#include "absl/strings/match.h"
#include "common/file.h"
#include "common/redactor.h"
#include "common/status.h"
#include "common/text.h"
#include "job/files/data_files.h"
#include "job/files/python_code.h"
#include "re2/re2.h"

namespace rankherd {
namespace {

// Files are not searched for shorter secrets. A value such as the 1 of a forwarded DEBUG=1 would
// match almost any file.
constexpr size_t kShortestSecret = 12;

// A FileBundle is a set of files that are sent together or not at all.
class FileBundle {
 public:
  // Adds a file. If `path` is a folder, adds all files under it whose names end in `suffix`, except
  // hidden ones.
  absl::Status Add(const fs::path& path, std::string_view suffix = "") {
    std::error_code ignored;
    if (!fs::is_directory(path, ignored)) return AddFile(path);
    for (const fs::path& entry : FolderEntries(path)) {
      const std::string name = entry.filename().string();
      if (++entries_seen_ > 10 * kMaxShippedFiles) return TooLarge();
      if (name.starts_with('.') || name == "__pycache__") continue;
      if (fs::is_directory(entry, ignored) ||
          (name.ends_with(suffix) && fs::is_regular_file(entry, ignored)))
        RH_TRY(Add(entry, suffix));
    }
    return absl::OkStatus();
  }

  // Adds a Python file, and the modules from its folder that it imports directly or indirectly.
  absl::Status AddWithImports(const fs::path& file) {
    static const LazyRE2 kImport = {
        R"((?m)(?:^|[:;])[^\w#\n]*(from +[\w.]+ +import\b[^#;\n]*|import +[\w.]+(?: +as +\w+)?(?: *, *[\w.]+(?: +as +\w+)?)*\s*?(?:$|[;#])))"};
    RH_TRY(AddFile(file));
    // `order_` grows during the loop, as imported files are added.
    for (size_t read = 0; read < order_.size();) {
      std::string_view source = files_.at(order_[read++]);
      for (std::string_view statement; RE2::FindAndConsume(&source, *kImport, &statement);)
        RH_TRY(AddImported(statement, file.parent_path()));
    }
    return absl::OkStatus();
  }

  // Adds the bundle's files to `run`. If a file contains a secret, or the total would exceed the
  // limits, it returns an error and leaves `run` unchanged.
  absl::Status AddTo(wire::RunRequest& run,
                     const std::map<std::string, std::string>& secrets) const {
    for (const auto& [path, contents] : files_) {
      if (const auto name = SecretIn(contents, secrets))
        return Invalid(path, " holds the secret ", *name, ", and what is sent along is stored");
    }
    auto all = run.files();
    all.insert(files_.begin(), files_.end());
    int64_t bytes = 0;
    for (const auto& [path, contents] : all) bytes += std::ssize(contents);
    if (bytes > kMaxShippedBytes || all.size() > kMaxShippedFiles) return TooLarge();
    *run.mutable_files() = std::move(all);
    return absl::OkStatus();
  }

 private:
  static absl::Status TooLarge() {
    return Invalid("a job takes along at most ", kMaxShippedBytes >> 20, " MiB, in ",
                   kMaxShippedFiles, " files");
  }

  // Adds the local modules that an import statement names. A package is added whole. A folder
  // without __init__.py might hold data, so only the modules that the statement names are added
  // from it.
  absl::Status AddImported(std::string_view statement, const fs::path& root) {
    static const LazyRE2 kWord = {R"((\w+))"};
    std::vector<fs::path> folders = {root};
    for (std::string word; RE2::FindAndConsume(&statement, *kWord, &word);) {
      for (const fs::path& folder : std::vector(folders)) {
        const fs::path stem = folder / word;
        if (Exists(stem.string() + ".py")) RH_TRY(AddFile(stem.string() + ".py"));
        if (!Exists(stem / "__init__.py")) {
          if (Exists(stem / ".")) folders.push_back(stem);
        } else if (!files_.contains(stem / "__init__.py")) {
          RH_TRY(Add(stem, ".py"));
        }
      }
    }
    return absl::OkStatus();
  }

  absl::Status AddFile(const fs::path& path) {
    if (files_.contains(path)) return absl::OkStatus();
    if (ValidUtf8(path.string()) != path.string())
      return Invalid("the name of ", ValidUtf8(path.string()), " is not UTF-8");
    std::error_code error;
    const auto size = static_cast<int64_t>(fs::file_size(path, error));
    if (error) return Invalid("cannot read ", path.string(), ": ", error.message());
    bytes_ += size;
    if (bytes_ > kMaxShippedBytes || files_.size() == kMaxShippedFiles) return TooLarge();
    RH_ASSIGN(std::string contents, ReadFile(path, kMaxShippedBytes));
    files_[order_.emplace_back(path)] = std::move(contents);
    return absl::OkStatus();
  }

  std::map<std::string, std::string> files_;
  std::vector<std::string> order_;
  int64_t bytes_ = 0;
  int entries_seen_ = 0;
};

// Adds the file to `run` if it exists on this machine. If it cannot be sent, adds a notice instead.
void PackIfItFits(const std::string& path, bool is_code, wire::RunRequest& run,
                  const std::map<std::string, std::string>& secrets,
                  std::vector<std::string>& notices) {
  if (!Exists(path)) return;
  FileBundle bundle;
  absl::Status status = is_code ? bundle.AddWithImports(path) : bundle.Add(path);
  if (status.ok()) status = bundle.AddTo(run, secrets);
  if (!status.ok())
    notices.push_back(
        absl::StrCat(path, " is not sent along, so the nodes must see it: ", status.message()));
}

}  // namespace

std::optional<std::string> SecretIn(std::string_view contents,
                                    const std::map<std::string, std::string>& secrets) {
  for (const auto& [name, value] : secrets) {
    if (value.size() >= kShortestSecret && absl::StrContains(contents, value) &&
        !IsExistingPath(value))
      return name;
  }
  return std::nullopt;
}

std::vector<std::string> PackCode(wire::RunRequest& run,
                                  const std::map<std::string, std::string>& secrets) {
  std::vector<std::string> notices;
  for (const auto& [key, file] : CodeFiles(run.job()))
    PackIfItFits(file, /*is_code=*/true, run, secrets, notices);
  return notices;
}

absl::StatusOr<std::vector<std::string>> PackFiles(
    wire::RunRequest& run, const std::map<std::string, std::string>& secrets) {
  for (const std::string& path : run.job().files()) {
    FileBundle bundle;
    absl::Status status = bundle.Add(path);
    if (status.ok()) status = bundle.AddTo(run, secrets);
    if (!status.ok()) return Invalid("files: ", path, " cannot be sent: ", status.message());
  }
  std::vector<std::string> notices = PackCode(run, secrets);
  Paths others = DataFiles(run.job());
  if (const auto file = TemplateFile(run.job())) others.insert(others.begin(), *file);
  for (const std::string& path : others)
    PackIfItFits(path, /*is_code=*/false, run, secrets, notices);
  return notices;
}

}  // namespace rankherd
