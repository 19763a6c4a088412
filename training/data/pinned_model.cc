#include "training/data/pinned_model.h"

#include <sys/stat.h>

#include <algorithm>
#include <set>

#include "absl/strings/str_cat.h"
#include "common/status.h"
#include "models/trained_parts.h"
#include "rankherd/progress.h"
#include "storage/model_folder.h"
#include "storage/weight_files.h"
#include "training/run/run_folder.h"

namespace rankherd {
namespace {

constexpr std::string_view kRecord = "model.pb";
constexpr std::string_view kIndex = "model.safetensors.index.json";
// Weights above this total size are linked, because copying them would delay the job's start.
constexpr uintmax_t kMaxCopiedBytes = 1 << 30;

bool Link(const fs::path& file, const fs::path& link) {
  std::error_code error;
  const fs::path real = fs::canonical(file, error);
  if (!error) fs::create_hard_link(real, link, error);
  if (error) fs::create_symlink(file, link, error);
  return !error;
}

std::string SizeAndMtimeOf(const fs::path& file) {
  struct stat info = {};
  if (stat(file.c_str(), &info) != 0) return "";
  return absl::StrCat(info.st_size, " ", info.st_mtim.tv_sec, ".", info.st_mtim.tv_nsec);
}

absl::StatusOr<Descriptions> DescriptionsOf(const JobInputs& inputs) {
  RH_ASSIGN(auto files, ReadDescriptions(inputs.model().folder()));
  // The job's own chat template replaces the model's, because the trained model expects the
  // template that it was trained with.
  if (inputs.own_template()) {
    files["chat_template.jinja"] = *inputs.own_template();
    files.erase("chat_template.json");
  }
  return std::make_shared<Descriptions::element_type>(std::move(files));
}

absl::Status CheckBaseOf(const fs::path& adapter, const std::string& model,
                         const Identity& identity) {
  const fs::path path = adapter / kBaseChecksumFile;
  if (!Exists(path)) return absl::OkStatus();
  RH_ASSIGN(const std::string checksum, ReadFile(path, 1 << 10));
  if (checksum.starts_with(identity.at(kWeightsChecksum))) return absl::OkStatus();
  return Invalid("the adapter ", adapter.string(), " was trained on other weights than those of ",
                 model, "; to use it anyway, remove its ", kBaseChecksumFile);
}

}  // namespace

absl::StatusOr<Descriptions> ReadJobsDescriptions(const fs::path& job_folder) {
  RH_ASSIGN(auto files, ReadDescriptions(PinnedModel::DescriptionsIn(job_folder)));
  return std::make_shared<Descriptions::element_type>(std::move(files));
}

absl::Status WriteJobsDescriptions(const fs::path& job_folder, const Descriptions& descriptions) {
  const DeclaredWait wait(DeclaredWait::Limit::kIo, "writing to " + job_folder.string());
  for (const auto& [name, contents] : *descriptions) {
    const fs::path path = PinnedModel::DescriptionsIn(job_folder) / name;
    if (Exists(path)) continue;
    RH_TRY(StorageFailure(MakeFolders(path.parent_path())));
    RH_TRY(StorageFailure(ReplaceFile(path, contents)));
  }
  return absl::OkStatus();
}

PinnedModel::PinnedModel(fs::path job_folder, std::string key, std::string node)
    : job_folder_(std::move(job_folder)), key_(std::move(key)), node_(std::move(node)) {
  const absl::StatusOr<std::string> bytes = ReadFile(job_folder_ / kRecord, 1 << 30);
  if (stored::PinnedModel record; bytes.ok() && record.ParseFromString(*bytes))
    record_ = std::move(record);
}

absl::StatusOr<std::string> PinnedModel::Source(const std::string& model) const {
  if (!record_) return model;
  const DeclaredWait wait(DeclaredWait::Limit::kIo, "looking for " + model);
  for (const auto& [name, stamp] : record_->stamps()) {
    if (!SizeAndMtimeOf(folder() / name).empty()) continue;
    return Invalid(key_, ": ", model, " no longer has ", name,
                   "; pass --resume, with the model's new place");
  }
  if (record_->revision().empty()) return folder().string();
  return absl::StrCat(model.substr(0, model.find('@')), "@", record_->revision());
}

wire::ModelSource PinnedModel::ForWorkers(wire::ModelSource loaded) const {
  if (loaded.hub_name().empty()) loaded.set_folder(folder().string());
  return loaded;
}

absl::Status PinnedModel::LinkWeights(const fs::path& model, stored::PinnedModel& record) const {
  RH_TRY(RemoveTree(folder()));
  RH_ASSIGN(const std::set<fs::path> files, ListWeightFiles(model));
  std::error_code error;
  // A safetensors index may name files outside the model's folder. Those paths resolve only from
  // the original folder, so the whole folder is linked.
  if (std::ranges::any_of(files, [&](const fs::path& file) {
        return file.parent_path() != (model / "").parent_path();
      })) {
    fs::create_directory_symlink(model, folder(), error);
    return absl::ErrnoToStatus(error.value(), "cannot create " + folder().string());
  }
  std::vector<std::string> small = rankherd::DescriptionsIn(model);
  if (Exists(model / kIndex)) small.emplace_back(kIndex);
  for (const std::string& name : small) RH_TRY(CopyFile(model / name, folder() / name));
  uintmax_t bytes = 0;
  for (const fs::path& file : files) bytes += fs::file_size(file, error);
  for (const fs::path& file : files) {
    const fs::path name = file.filename();
    // The file is also copied if linking fails, because some mounted object stores support neither
    // hard links nor symlinks.
    if (bytes <= kMaxCopiedBytes || !Link(file, folder() / name))
      RH_TRY(CopyFile(file, folder() / name));
    // Protobuf would hash a temporary string that it has already freed, if it were given a path.
    (*record.mutable_stamps())[name.string()] = SizeAndMtimeOf(folder() / name);
  }
  return absl::OkStatus();
}

absl::StatusOr<Identity> PinnedModel::PinFiles(
    const wire::ModelSource& loaded, absl::FunctionRef<absl::StatusOr<Identity>()> identify,
    absl::FunctionRef<absl::Status(const Identity&)> also) {
  const DeclaredWait wait(DeclaredWait::Limit::kIo, "reading " + loaded.folder());
  if (record_) {
    Identity first(record_->identity().begin(), record_->identity().end());
    for (const auto& [name, stamp] : record_->stamps()) {
      if (SizeAndMtimeOf(folder() / name) == stamp) continue;
      RH_ASSIGN(const Identity now, identify());
      if (now == first) break;
      return Invalid(key_, ": ", name,
                     " has been overwritten since the job started; put the "
                     "original back, and pass --resume");
    }
    return first;
  }
  stored::PinnedModel record;
  record.set_revision(loaded.revision());
  if (!loaded.hub_name().empty()) {
    record.set_downloaded_to(loaded.folder());
    record.set_downloaded_on(node_);
  }
  RH_TRY(StorageFailure(MakeFolders(job_folder_)));
  if (loaded.hub_name().empty()) RH_TRY(StorageFailure(LinkWeights(loaded.folder(), record)));
  RH_ASSIGN(Identity identity, identify());
  RH_TRY(also(identity));
  record.mutable_identity()->insert(identity.begin(), identity.end());
  RH_TRY(StorageFailure(ReplaceFile(job_folder_ / kRecord, record.SerializeAsString())));
  record_ = std::move(record);
  return identity;
}

absl::StatusOr<Identity> PinnedModel::Pin(const v1::JobSpec& spec, const JobInputs& inputs) {
  const auto pin_the_rest = [&](const Identity& identity) -> absl::Status {
    RH_ASSIGN(const Descriptions descriptions, DescriptionsOf(inputs));
    RH_TRY(WriteJobsDescriptions(job_folder_, descriptions));
    const fs::path adapter = spec.policy().lora().adapter();
    if (adapter.empty()) return absl::OkStatus();
    RH_TRY(CheckBaseOf(adapter, spec.model(), identity));
    return StorageFailure(
        CopyFile(adapter / kAdapterWeightsFile, job_folder_ / "adapter" / kAdapterWeightsFile));
  };
  return PinFiles(inputs.model(), [&] { return IdentityOf(spec, inputs); }, pin_the_rest);
}

absl::StatusOr<Identity> PinnedModel::PinRole(const std::string& role, const JobInputs& inputs) {
  const wire::ModelSource& loaded = inputs.model(role);
  return PinFiles(
      loaded, [&] { return IdentityOfModel(loaded.folder(), inputs.configs().at(role)); },
      [](const Identity& /*identity*/) { return absl::OkStatus(); });
}

}  // namespace rankherd
