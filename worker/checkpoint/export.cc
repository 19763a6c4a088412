#include "worker/checkpoint/export.h"

#include <fcntl.h>

#include <array>

#include "absl/strings/str_format.h"
#include "common/file.h"
#include "common/status.h"
#include "plan/json_file.h"
#include "rankherd/progress.h"
#include "worker/parallel/resharder.h"

namespace rankherd {
namespace {

constexpr int64_t kExportedBytes = sizeof(float);

struct ExportedFile {
  std::string name;
  // Whole tensors, as they follow each other after the header.
  std::vector<Slice> tensors;
};

std::vector<ExportedFile> DivideIntoFiles(const WeightLayout& layout, int64_t file_bytes) {
  std::vector<ExportedFile> files;
  int64_t used = 0;
  for (const ShardedTensor& tensor : layout.tensors) {
    const int64_t bytes = tensor.whole().elements() * kExportedBytes;
    if (files.empty() || used + bytes > file_bytes) {
      files.emplace_back();
      used = 0;
    }
    files.back().tensors.push_back({.tensor = tensor.slice.tensor, .box = tensor.whole()});
    used += bytes;
  }
  for (size_t i = 0; i < files.size(); ++i) {
    files[i].name = files.size() == 1
                        ? "model.safetensors"
                        : absl::StrFormat("model-%05d-of-%05d.safetensors", i + 1, files.size());
  }
  return files;
}

absl::StatusOr<File> BeginSafetensors(const fs::path& path, const WeightLayout& layout,
                                      const std::vector<Slice>& tensors) {
  nlohmann::json entries = {{"__metadata__", {{"format", "pt"}}}};
  for (const Slice& slice : Packed(tensors)) {
    const ShardedTensor& tensor = layout.tensors[slice.tensor];
    entries[tensor.name] = {
        {"dtype", "F32"},
        {"shape", tensor.shape},
        {"data_offsets",
         {slice.offset * kExportedBytes, (slice.offset + slice.box.elements()) * kExportedBytes}}};
  }
  std::string header = entries.dump();
  header.resize(RoundUp(std::ssize(header), 8), ' ');  // Aligns the data.
  const uint64_t header_size = header.size();

  RH_ASSIGN(File file, File::Open(path, O_WRONLY | O_CREAT | O_TRUNC));
  RH_TRY(file.Write({reinterpret_cast<const char*>(&header_size), sizeof header_size}));
  RH_TRY(file.Write(header));
  return file;
}

// `file` is null on all ranks but the first.
absl::Status GatherInto(const File* file, const std::vector<Slice>& tensors, const Weights& weights,
                        const Group& ranks, int64_t bucket_bytes) {
  const Holdings holdings(weights.layout->config, weights.layout->partition);
  const int64_t step = bucket_bytes / kExportedBytes;
  for (int64_t first = 0; first < CountElements(tensors); first += step) {
    const std::vector<Slice> parts = Packed(Stretch(tensors, first, first + step));
    const auto wanted = [&](int rank) { return rank == 0 ? parts : std::vector<Slice>(); };
    const at::Tensor bucket = at::empty({CountElements(wanted(ranks.rank()))}, weights.options());
    Resharder(ranks, PlanRoute(holdings, wanted, ranks.rank(), ranks.size()), weights.options(),
              bucket_bytes)
        .Move(weights.blocks, {&bucket, 1}, "export");
    if (file == nullptr) continue;
    const at::Tensor host = bucket.cpu();
    RH_TRY(file->Write({static_cast<const char*>(host.const_data_ptr()), host.nbytes()}));
    ReportProgress();
  }
  return file != nullptr ? file->Sync() : absl::OkStatus();
}

absl::Status WriteIndex(const fs::path& folder, const WeightLayout& layout,
                        const std::vector<ExportedFile>& files) {
  if (files.size() == 1) return absl::OkStatus();
  nlohmann::json index;
  int64_t total = 0;
  for (const auto& [name, tensors] : files) {
    for (const Slice& slice : tensors)
      index["weight_map"][layout.tensors[slice.tensor].name] = name;
    total += CountElements(tensors) * kExportedBytes;
  }
  index["metadata"]["total_size"] = total;
  return ReplaceFile(folder / "model.safetensors.index.json", index.dump(2) + "\n");
}

absl::Status CopyDescriptions(const fs::path& source, const fs::path& folder) {
  RH_ASSIGN(nlohmann::json config, ReadJsonObject(source / "config.json"));
  // transformers 4 reads the first, and 5 the second.
  config["torch_dtype"] = config["dtype"] = "float32";
  RH_TRY(ReplaceFile(folder / "config.json", config.dump(2) + "\n"));

  static constexpr std::array kCompanions = {"added_tokens.json",
                                             "chat_template.jinja",
                                             "chat_template.json",
                                             "generation_config.json",
                                             "merges.txt",
                                             "special_tokens_map.json",
                                             "tokenizer.json",
                                             "tokenizer.model",
                                             "tokenizer_config.json",
                                             "vocab.json"};
  for (const char* name : kCompanions) {
    if (!Exists(source / name)) continue;
    RH_ASSIGN(const std::string contents, ReadFile(source / name, kMaxJsonBytes));
    RH_TRY(ReplaceFile(folder / name, contents));
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status ExportModel(const Weights& weights, const Group& ranks, const fs::path& source,
                         const fs::path& target, ExportSizes sizes) {
  const std::vector<ExportedFile> files = DivideIntoFiles(*weights.layout, sizes.file_bytes);
  if (ranks.rank() > 0) {
    for (const ExportedFile& file : files)
      RH_TRY(GatherInto(nullptr, file.tensors, weights, ranks, sizes.bucket_bytes));
    return absl::OkStatus();
  }
  const DeclaredWait wait(DeclaredWait::Limit::kIo, "writing " + target.string());
  const fs::path partial = target.string() + ".partial";
  RH_TRY(RemoveTree(partial));
  RH_TRY(MakeFolders(partial));
  for (const auto& [name, tensors] : files) {
    RH_ASSIGN(const File file, BeginSafetensors(partial / name, *weights.layout, tensors));
    RH_TRY(GatherInto(&file, tensors, weights, ranks, sizes.bucket_bytes));
  }
  RH_TRY(WriteIndex(partial, *weights.layout, files));
  RH_TRY(CopyDescriptions(source, partial));
  RH_TRY(RemoveTree(target));
  return Rename(partial, target);
}

}  // namespace rankherd
