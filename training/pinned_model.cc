#include "training/pinned_model.h"

#include <sys/stat.h>

#include <algorithm>
#include <set>

#include "absl/strings/str_cat.h"
#include "common/status.h"
#include "plan/weight_files.h"
#include "rankherd/progress.h"
#include "storage/model_folder.h"
#include "training/run_folder.h"

namespace rankherd {
namespace {

constexpr std::string_view kRecord = "model.pb";
constexpr std::string_view kIndex = "model.safetensors.index.json";

std::string StampOf(const fs::path& file) {
  struct stat info = {};
  if (stat(file.c_str(), &info) != 0) return "";
  return absl::StrCat(info.st_size, " ", info.st_mtim.tv_sec, ".", info.st_mtim.tv_nsec);
}

}  // namespace

PinnedModel::PinnedModel(fs::path job_folder) : job_folder_(std::move(job_folder)) {
  const absl::StatusOr<std::string> bytes = ReadFile(job_folder_ / kRecord, 1 << 30);
  if (stored::PinnedModel record; bytes.ok() && record.ParseFromString(*bytes))
    record_ = std::move(record);
}

std::string PinnedModel::Source(const std::string& model) const {
  if (!record_) return model;
  if (record_->revision().empty()) return folder().string();
  return absl::StrCat(model.substr(0, model.find('@')), "@", record_->revision());
}

wire::ModelSource PinnedModel::ForWorkers(wire::ModelSource loaded) const {
  if (loaded.hub_name().empty()) loaded.set_folder(folder().string());
  return loaded;
}

absl::Status PinnedModel::LinkWeights(const JobInputs& inputs, stored::PinnedModel& record) const {
  const fs::path model = inputs.model().folder();
  RH_TRY(RemoveTree(folder()));
  RH_ASSIGN(const std::set<fs::path> files, ListWeightFiles(model));
  std::error_code error;
  // An index may name files outside its folder, which only resolve from there.
  if (std::ranges::any_of(files, [&](const fs::path& file) {
        return file.parent_path() != (model / "").parent_path();
      })) {
    fs::create_directory_symlink(model, folder(), error);
    return absl::ErrnoToStatus(error.value(), "cannot create " + folder().string());
  }
  std::vector<std::string> small = rankherd::DescriptionsIn(model);
  if (Exists(model / kIndex)) small.emplace_back(kIndex);
  for (const std::string& name : small) RH_TRY(CopyFile(model / name, folder() / name));
  for (const fs::path& file : files) {
    const fs::path name = file.filename();
    const fs::path real = fs::canonical(file, error);
    if (!error) fs::create_hard_link(real, folder() / name, error);
    if (error) fs::create_symlink(file, folder() / name, error);
    // Some mounts of object stores have no links of either kind.
    if (error) RH_TRY(CopyFile(file, folder() / name));
    (*record.mutable_stamps())[name] = StampOf(folder() / name);
  }
  return absl::OkStatus();
}

absl::Status PinnedModel::WriteDescriptions(const JobInputs& inputs) const {
  RH_ASSIGN(auto descriptions, ReadDescriptions(inputs.model().folder()));
  // The trained model expects the template that it was trained with.
  if (inputs.own_template()) {
    descriptions["chat_template.jinja"] = *inputs.own_template();
    descriptions.erase("chat_template.json");
  }
  for (const auto& [name, contents] : descriptions) {
    const fs::path path = DescriptionsIn(job_folder_) / name;
    RH_TRY(MakeFolders(path.parent_path()));
    RH_TRY(ReplaceFile(path, contents));
  }
  return absl::OkStatus();
}

absl::StatusOr<Identity> PinnedModel::Pin(const v1::JobSpec& spec, const JobInputs& inputs) {
  const DeclaredWait wait(DeclaredWait::Limit::kIo, "reading " + inputs.model().folder());
  if (record_) {
    const Identity first(record_->identity().begin(), record_->identity().end());
    for (const auto& [name, stamp] : record_->stamps()) {
      if (StampOf(folder() / name) == stamp) continue;
      RH_ASSIGN(const Identity now, IdentityOf(spec, inputs));
      if (now == first) break;
      return Invalid("model: ", name,
                     " has been overwritten since the job started; put the "
                     "original back, and pass --resume");
    }
    return first;
  }
  stored::PinnedModel record;
  record.set_revision(inputs.model().revision());
  if (inputs.model().hub_name().empty()) RH_TRY(StorageFailure(LinkWeights(inputs, record)));
  RH_TRY(StorageFailure(WriteDescriptions(inputs)));
  RH_ASSIGN(Identity identity, IdentityOf(spec, inputs));
  record.mutable_identity()->insert(identity.begin(), identity.end());
  RH_TRY(StorageFailure(ReplaceFile(job_folder_ / kRecord, record.SerializeAsString())));
  record_ = std::move(record);
  return identity;
}

}  // namespace rankherd
