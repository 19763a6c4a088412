#include "job/files/data_folder.h"

#include <algorithm>
#include <map>
#include <optional>

#include "absl/strings/ascii.h"
#include "absl/strings/strip.h"
#include "common/file.h"
#include "common/json_file.h"
#include "common/status.h"
#include "common/text.h"
#include "re2/re2.h"

namespace rankherd {
namespace {

// The Hugging Face Hub nests shards as deep as CONFIG/data/SPLIT/FILE.
constexpr int kMaxFolderDepth = 3;

// Returns the extension that gives a data file's format, or an empty string for any other file.
std::string FormatOfFile(const fs::path& file) {
  static const LazyRE2 kData = {R"(.*\.(parquet|arrow|feather|jsonl|ndjson|json|csv|tsv))"};
  static const LazyRE2 kDescription = {R"((dataset_(dict|infos?)|config)\.json)"};
  const std::string name = absl::AsciiStrToLower(file.filename().string());
  std::string format;
  if (!RE2::FullMatch(name, *kDescription))
    RE2::FullMatch(absl::StripSuffix(name, ".gz"), *kData, &format);
  return format;
}

// Returns the split that a path names. If several components name one, the first decides.
std::optional<DataSplit> SplitNamedIn(const fs::path& relative) {
  static const LazyRE2 kSplit = {
      R"((?i)(?:^|[-._ /0-9])(?:(train(?:ing)?)|(val(?:id(?:ation)?)?|dev)|test(?:ing)?|eval(?:uation)?)[-._ /0-9])"};
  std::string train;
  std::string validation;
  if (!RE2::PartialMatch(relative.string(), *kSplit, &train, &validation)) return std::nullopt;
  if (!train.empty()) return DataSplit::kTrain;
  return validation.empty() ? DataSplit::kTest : DataSplit::kValidation;
}

// Adds the shards that state.json lists in a folder from save_to_disk(). Other Arrow files there
// may be caches of Dataset.map(), and are ignored.
absl::Status AddSavedShards(const fs::path& folder, std::vector<fs::path>& files) {
  RH_ASSIGN(nlohmann::json state, ReadJsonObject(folder / "state.json"));
  for (const nlohmann::json& shard : state["_data_files"]) {
    if (!shard.contains("filename") || !shard["filename"].is_string())
      return Invalid((folder / "state.json").string(), " has a shard without a filename");
    files.push_back(folder / shard["filename"].get<std::string>());
  }
  return absl::OkStatus();
}

absl::Status AddDataFiles(const fs::path& folder, int depth, std::vector<fs::path>& files) {
  if (Exists(folder / "state.json") && Exists(folder / "dataset_info.json"))
    return AddSavedShards(folder, files);
  for (const fs::path& entry : FolderEntries(folder)) {
    // Spark and macOS leave metadata files whose names start with '.' or '_'.
    const std::string name = entry.filename().string();
    if (name.starts_with('.') || name.starts_with('_')) continue;
    if (ValidUtf8(name) != name)
      return Invalid("the name of ", ValidUtf8(entry.string()), " is not UTF-8");
    if (!Exists(entry / ".")) {
      if (!FormatOfFile(entry).empty()) files.push_back(entry);
    } else if (depth < kMaxFolderDepth) {
      RH_TRY(AddDataFiles(entry, depth + 1, files));
    }
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<std::vector<std::string>> FilesInDataFolder(const fs::path& folder,
                                                           DataSplit split) {
  std::vector<fs::path> found;
  RH_TRY(AddDataFiles(folder, 0, found));
  if (found.empty())
    return Invalid(folder.string(), " is a folder without Parquet, Arrow, JSON, CSV or TSV files");

  std::map<std::optional<DataSplit>, std::vector<std::string>> splits;
  for (const fs::path& file : found)
    splits[SplitNamedIn(file.lexically_relative(folder))].push_back(file);
  std::optional<DataSplit> chosen = split;
  if (split == DataSplit::kValidation && !splits.contains(split)) chosen = DataSplit::kTest;
  if (splits.size() == 1 && splits.contains(std::nullopt)) chosen = std::nullopt;
  const std::vector<std::string>& files = splits[chosen];
  if (files.empty()) {
    return Invalid(folder.string(), " has no ",
                   split == DataSplit::kTrain ? "train" : "validation or test",
                   " split; name the files that you mean, such as ", found.front().string());
  }
  // All files must have the same folder and format. Otherwise several configurations of a data set,
  // or one table in two formats, would be concatenated as if they were shards.
  const fs::path first = files.front();
  const auto is_like_first = [&](const fs::path& file) {
    return file.parent_path() == first.parent_path() && FormatOfFile(file) == FormatOfFile(first);
  };
  constexpr std::string_view kAdvice = "; name the files that you mean, or a pattern";
  if (const auto other = std::ranges::find_if_not(files, is_like_first); other != files.end())
    return Invalid(first.string(), " and ", *other, " are not shards of one table", kAdvice);
  const std::vector<std::string>& unnamed = splits[std::nullopt];
  if (const auto other = std::ranges::find_if(unnamed, is_like_first);
      chosen && other != unnamed.end())
    return Invalid(first.string(), " names a split, and ", *other, " names none", kAdvice);
  return files;
}

}  // namespace rankherd
