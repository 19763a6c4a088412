#include "job/files/data_files.h"

#include <fnmatch.h>

#include <utility>

#include "common/file.h"
#include "common/status.h"
#include "common/text.h"
#include "job/files/data_folder.h"
#include "re2/re2.h"

namespace rankherd {
namespace {

bool IsPattern(const fs::path& name) {
  return name.string().find_first_of("*?[") != std::string::npos;
}

Paths Joined(const std::string& first,
             const google::protobuf::RepeatedPtrField<std::string>& rest) {
  Paths paths = {first};
  paths.insert(paths.end(), rest.begin(), rest.end());
  return paths;
}

Paths ExpandPattern(const std::string& pattern) {
  // Unlike glob(3), this takes a name literally if it exists, even if it contains brackets.
  Paths found = {""};
  for (const fs::path& name : fs::path(pattern)) {
    for (const fs::path folder : std::exchange(found, {})) {
      if (Exists(folder / name)) {
        found.push_back(folder / name);
      } else if (IsPattern(name)) {
        for (const fs::path& entry : FolderEntries(folder)) {
          if (fnmatch(name.c_str(), entry.filename().c_str(), FNM_PERIOD) == 0 &&
              ValidUtf8(entry.string()) == entry.string())
            found.push_back(entry);
        }
      }
    }
  }
  std::erase_if(found, [](const std::string& path) { return Exists(fs::path(path) / "."); });
  return found.empty() ? Paths{pattern} : found;
}

}  // namespace

Paths TrainFiles(const v1::JobSpec& job) {
  const v1::JobSpec::Data& data = job.data();
  return data.train().empty() ? Paths() : Joined(data.train(), data.more_train());
}

Paths ValidationFiles(const v1::JobSpec& job) {
  const v1::JobSpec::Data& data = job.data();
  return data.has_validation() ? Joined(data.validation(), data.more_validation()) : Paths();
}

Paths DataFiles(const v1::JobSpec& job) {
  Paths paths = TrainFiles(job);
  for (std::string& path : ValidationFiles(job)) paths.push_back(std::move(path));
  return paths;
}

void ReplaceDataFiles(v1::JobSpec& job,
                      const std::function<Paths(const std::string&, DataSplit)>& replace) {
  const auto rewrite = [&](DataSplit split, const Paths& old, std::string* first, auto* rest) {
    Paths paths;
    for (const std::string& path : old) {
      for (std::string& replacement : replace(path, split)) paths.push_back(std::move(replacement));
    }
    *first = paths.front();
    rest->Assign(paths.begin() + 1, paths.end());
  };
  v1::JobSpec::Data& data = *job.mutable_data();
  if (!data.train().empty())
    rewrite(DataSplit::kTrain, TrainFiles(job), data.mutable_train(), data.mutable_more_train());
  if (data.has_validation())
    rewrite(DataSplit::kValidation, ValidationFiles(job), data.mutable_validation(),
            data.mutable_more_validation());
}

bool IsHubDataset(const std::string& text, const fs::path& base) {
  static constexpr LazyRE2 kName = {R"(([[:alnum:]][\w.-]*)/([\w.-]+)(?::[^:]*(?::.+)?)?)"};
  static constexpr LazyRE2 kFile = {R"((?i)\.(jsonl?|ndjson|parquet|arrow|[ct]sv|txt|gz|zstd?)$)"};
  std::string owner;
  std::string name;
  return RE2::FullMatch(text, *kName, &owner, &name) && !Exists(base / owner) &&
         !RE2::PartialMatch(name, *kFile);
}

bool IsForDatasets(const std::string& path) {
  static constexpr LazyRE2 kFolder = {"(/.*?):[^:/]*(?::[^/]+)?"};
  std::string folder;
  return !path.starts_with('/') || (RE2::FullMatch(path, *kFolder, &folder) && !Exists(path) &&
                                    Exists(fs::path(folder) / "."));
}

absl::Status ExpandDataFiles(v1::JobSpec& job) {
  absl::Status status;
  ReplaceDataFiles(job, [&](const std::string& path, DataSplit split) -> Paths {
    if (IsForDatasets(path)) return {path};
    if (!Exists(fs::path(path) / ".")) return ExpandPattern(path);
    const absl::StatusOr<Paths> files = FilesInDataFolder(path, split);
    if (files.ok()) return *files;
    status.Update(Invalid(split == DataSplit::kTrain ? "data.train: " : "data.validation: ",
                          files.status().message()));
    return {path};
  });
  return status;
}

std::optional<std::string> TemplateFile(const v1::JobSpec& job) {
  const std::string& chat_template = job.data().chat_template();
  return chat_template.starts_with('/') ? std::optional(chat_template) : std::nullopt;
}

std::string FixedPart(const std::string& pattern) {
  fs::path fixed;
  for (const fs::path& name : fs::path(pattern)) {
    if (IsPattern(name)) break;
    fixed /= name;
  }
  return fixed;
}

}  // namespace rankherd
