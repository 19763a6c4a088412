#include "job/files/shipped_files.h"

#include <algorithm>
#include <map>

#include "absl/strings/match.h"
#include "common/file.h"
#include "common/redactor.h"
#include "common/status.h"
#include "common/text.h"
#include "job/files/data_files.h"
#include "re2/re2.h"

namespace rankherd {
namespace {

// A shorter value, as in a forwarded DEBUG=1, is found anywhere.
constexpr size_t kShortestSecret = 12;

// Files that are sent together, or not at all.
class Parcel {
 public:
  // With a folder, all in it whose names end in `suffix`, apart from hidden ones.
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

  // With the modules beside it that it imports, and that they do.
  absl::Status AddWithImports(const fs::path& file) {
    static const LazyRE2 kImport = {
        R"((?m)(?:^|[:;])[^\w#\n]*(from +[\w.]+ +import\b[^#;\n]*|import +[\w.]+(?: +as +\w+)?(?: *, *[\w.]+(?: +as +\w+)?)*\s*?(?:$|[;#])))"};
    RH_TRY(AddFile(file));
    // It grows meanwhile.
    for (size_t read = 0; read < order_.size();) {
      std::string_view source = files_.at(order_[read++]);
      for (std::string_view statement; RE2::FindAndConsume(&source, *kImport, &statement);)
        RH_TRY(AddImported(statement, file.parent_path()));
    }
    return absl::OkStatus();
  }

  // Leaves `run` as it is if the two together are too large.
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

  // A package goes whole. A folder without __init__.py may as well be one of data, so of that only
  // what the statement names.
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

// Adds a notice if the file is here, and does not fit.
void PackIfItFits(const std::string& path, bool is_code, wire::RunRequest& run,
                  const std::map<std::string, std::string>& secrets,
                  std::vector<std::string>& notices) {
  if (!Exists(path)) return;
  Parcel parcel;
  absl::Status status = is_code ? parcel.AddWithImports(path) : parcel.Add(path);
  if (status.ok()) status = parcel.AddTo(run, secrets);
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

std::vector<std::string> PackRewards(wire::RunRequest& run,
                                     const std::map<std::string, std::string>& secrets) {
  std::vector<std::string> notices;
  for (const v1::JobSpec::Reward& term : run.job().reward()) {
    if (const auto file = RewardFile(term))
      PackIfItFits(*file, /*is_code=*/true, run, secrets, notices);
  }
  return notices;
}

absl::StatusOr<std::vector<std::string>> PackFiles(
    wire::RunRequest& run, const std::map<std::string, std::string>& secrets) {
  for (const std::string& path : run.job().files()) {
    Parcel parcel;
    absl::Status status = parcel.Add(path);
    if (status.ok()) status = parcel.AddTo(run, secrets);
    if (!status.ok()) return Invalid("files: ", path, " cannot be sent: ", status.message());
  }
  std::vector<std::string> notices = PackRewards(run, secrets);
  Paths others = DataFiles(run.job());
  if (const auto file = TemplateFile(run.job())) others.insert(others.begin(), *file);
  for (const std::string& path : others)
    PackIfItFits(path, /*is_code=*/false, run, secrets, notices);
  return notices;
}

}  // namespace rankherd
