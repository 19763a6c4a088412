#include "worker/checkpoint/export.h"

#include <fcntl.h>

#include <array>

#include "absl/strings/str_format.h"
#include "common/file.h"
#include "common/status.h"
#include "plan/json_file.h"
#include "rankherd/progress.h"

namespace rankherd {
namespace {

using Shard = std::vector<std::pair<std::string, at::Tensor>>;

std::vector<Shard> DivideIntoShards(const Weights& weights, int64_t shard_bytes) {
  std::vector<Shard> shards;
  int64_t used = 0;
  for (size_t block = 0; block < weights.blocks.size(); ++block) {
    for (const auto& [name, extent] : weights.layout[block].stored) {
      const at::Tensor tensor = ViewOf(weights.blocks[block], extent);
      const auto bytes = static_cast<int64_t>(tensor.nbytes());
      if (shards.empty() || used + bytes > shard_bytes) {
        shards.emplace_back();
        used = 0;
      }
      shards.back().emplace_back(name, tensor);
      used += bytes;
    }
  }
  return shards;
}

absl::Status WriteSafetensors(const fs::path& path, const Shard& shard) {
  nlohmann::json entries = {{"__metadata__", {{"format", "pt"}}}};
  size_t offset = 0;
  for (const auto& [name, tensor] : shard) {
    entries[name] = {{"dtype", "F32"},
                     {"shape", tensor.sizes().vec()},
                     {"data_offsets", {offset, offset + tensor.nbytes()}}};
    offset += tensor.nbytes();
  }
  std::string header = entries.dump();
  header.resize((header.size() + 7) / 8 * 8, ' ');  // Aligns the data.
  const uint64_t header_size = header.size();

  RH_ASSIGN(const File file, File::Open(path, O_WRONLY | O_CREAT | O_TRUNC));
  RH_TRY(file.Write({reinterpret_cast<const char*>(&header_size), sizeof header_size}));
  RH_TRY(file.Write(header));
  for (const auto& [name, tensor] : shard) {
    const at::Tensor host = tensor.cpu();
    RH_TRY(file.Write({static_cast<const char*>(host.const_data_ptr()), host.nbytes()}));
    ReportProgress();
  }
  return file.Sync();
}

absl::Status WriteWeightFiles(const Weights& weights, const fs::path& folder, int64_t shard_bytes) {
  const std::vector<Shard> shards = DivideIntoShards(weights, shard_bytes);
  if (shards.size() == 1) return WriteSafetensors(folder / "model.safetensors", shards.front());
  nlohmann::json index;
  size_t total = 0;
  for (size_t i = 0; i < shards.size(); ++i) {
    const std::string file =
        absl::StrFormat("model-%05d-of-%05d.safetensors", i + 1, shards.size());
    RH_TRY(WriteSafetensors(folder / file, shards[i]));
    for (const auto& [name, tensor] : shards[i]) {
      index["weight_map"][name] = file;
      total += tensor.nbytes();
    }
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

absl::Status ExportModel(const Weights& weights, const fs::path& source, const fs::path& target,
                         int64_t shard_bytes) {
  const DeclaredWait wait(DeclaredWait::Limit::kIo, "writing " + target.string());
  const fs::path partial = target.string() + ".partial";
  RH_TRY(RemoveTree(partial));
  RH_TRY(MakeFolders(partial));
  RH_TRY(WriteWeightFiles(weights, partial, shard_bytes));
  RH_TRY(CopyDescriptions(source, partial));
  RH_TRY(RemoveTree(target));
  return Rename(partial, target);
}

}  // namespace rankherd
