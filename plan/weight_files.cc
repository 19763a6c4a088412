#include "plan/weight_files.h"

#include <fcntl.h>

#include <set>

#include "absl/strings/str_join.h"
#include "common/file.h"
#include "common/status.h"
#include "plan/json_file.h"

namespace rankherd {
namespace {

using TensorIndex = std::map<std::string, TensorInFile>;

absl::StatusOr<std::set<fs::path>> ListWeightFiles(const fs::path& folder) {
  if (Exists(folder / "model.safetensors")) return std::set{folder / "model.safetensors"};
  const fs::path index_path = folder / "model.safetensors.index.json";
  if (!Exists(index_path)) {
    return Invalid(folder.string(),
                   " has no model.safetensors and no index of shards; only "
                   "safetensors weights can be loaded");
  }
  RH_ASSIGN(nlohmann::json index, ReadJsonObject(index_path));
  std::set<fs::path> files;
  for (const nlohmann::json& name : index["weight_map"]) {
    if (!name.is_string()) return Invalid(index_path.string(), ": weight_map must name files");
    files.insert(folder / name.get<std::string>());
  }
  return files;
}

// Throws nlohmann's exceptions on an entry of the wrong form.
absl::StatusOr<TensorInFile> ReadEntry(const nlohmann::json& entry, int64_t data_start,
                                       int64_t data_size) {
  TensorInFile tensor;
  const std::string type = entry.at("dtype");
  if (type != "F32" && type != "F16" && type != "BF16") {
    return Invalid("is stored as ", type, "; only F32, F16 and BF16 are supported");
  }
  tensor.type = type == "F32"   ? StoredType::kF32
                : type == "F16" ? StoredType::kF16
                                : StoredType::kBf16;
  tensor.shape = entry.at("shape").get<std::vector<int64_t>>();
  const int64_t begin = entry.at("data_offsets").at(0);
  const int64_t end = entry.at("data_offsets").at(1);
  if (begin < 0 || end < begin || end > data_size) {
    return Invalid("lies past the end of the file, which may be a partial download");
  }
  double bytes = tensor.type == StoredType::kF32 ? 4 : 2;  // A double cannot overflow.
  for (const int64_t size : tensor.shape) bytes *= static_cast<double>(size);
  if (bytes != static_cast<double>(end - begin))
    return Invalid("has a size that does not fit its shape");
  tensor.offset = data_start + begin;
  tensor.bytes = end - begin;
  return tensor;
}

absl::Status ReadHeader(const fs::path& path, TensorIndex& tensors) {
  RH_ASSIGN(const File file, File::Open(path, O_RDONLY));
  RH_ASSIGN(const int64_t file_size, file.Size());
  int64_t header_size = 0;
  RH_TRY(file.ReadAt(0, &header_size, sizeof header_size));
  if (header_size <= 0 || header_size > std::min(kMaxJsonBytes, file_size - 8)) {
    return Invalid(path.string(),
                   " is not a safetensors file; it may be cut off, or a Git LFS pointer");
  }
  RH_ASSIGN(const std::string text, file.ReadAt(8, header_size));
  RH_ASSIGN(const nlohmann::json header, ParseJsonObject(text, path.string()));
  for (const auto& [name, entry] : header.items()) {
    // Old checkpoints also hold rotary frequencies, which follow from the config.
    if (name == "__metadata__" || name.ends_with("rotary_emb.inv_freq")) continue;
    absl::StatusOr<TensorInFile> tensor;
    try {
      tensor = ReadEntry(entry, 8 + header_size, file_size - 8 - header_size);
    } catch (const nlohmann::json::exception&) {
      tensor = Invalid("has a damaged entry in the header");
    }
    if (!tensor.ok()) return Invalid(path.string(), ": ", name, " ", tensor.status().message());
    tensor->file = path;
    tensors[name] = *std::move(tensor);
  }
  return absl::OkStatus();
}

absl::Status RequireSameTensor(const TensorInFile& embedding, const TensorInFile& head) {
  constexpr int64_t kChunkBytes = 1 << 22;
  RH_ASSIGN(const File embedding_file, File::Open(embedding.file, O_RDONLY));
  RH_ASSIGN(const File head_file, File::Open(head.file, O_RDONLY));
  bool same = embedding.type == head.type && embedding.shape == head.shape;
  for (int64_t done = 0; same && done < head.bytes; done += kChunkBytes) {
    const int64_t size = std::min(kChunkBytes, head.bytes - done);
    RH_ASSIGN(const std::string first, embedding_file.ReadAt(embedding.offset + done, size));
    RH_ASSIGN(const std::string second, head_file.ReadAt(head.offset + done, size));
    same = first == second;
  }
  if (same) return absl::OkStatus();
  return Invalid(head.file.string(),
                 ": lm_head.weight differs from the embedding, though config.json "
                 "has tie_word_embeddings; set that to false to use both");
}

}  // namespace

absl::StatusOr<TensorIndex> LocateWeights(const fs::path& folder, const WeightLayout& layout) {
  RH_ASSIGN(const std::set<fs::path> files, ListWeightFiles(folder));
  TensorIndex found;
  for (const fs::path& file : files) {
    if (const absl::Status status = ReadHeader(file, found); !status.ok())
      return Invalid(status.message());
  }
  // A tied pair may be saved under either name, or under both.
  if (layout.config.tied_embeddings) {
    if (auto head = found.extract("lm_head.weight")) {
      const auto [embedding, only_copy] =
          found.try_emplace(layout.tensors.front().name, head.mapped());
      if (!only_copy) RH_TRY(RequireSameTensor(embedding->second, head.mapped()));
    }
  }

  TensorIndex located;
  for (const ShardedTensor& tensor : layout.tensors) {
    auto entry = found.extract(tensor.name);
    if (!entry) {
      return Invalid(folder.string(), ": the weights lack ", tensor.name,
                     ", which config.json calls for");
    }
    if (entry.mapped().shape != tensor.shape) {
      return Invalid(entry.mapped().file.string(), ": ", tensor.name, " has shape [",
                     absl::StrJoin(entry.mapped().shape, ", "), "], but config.json calls for [",
                     absl::StrJoin(tensor.shape, ", "), "]");
    }
    located.insert(std::move(entry));
  }
  if (!found.empty()) {
    return Invalid(found.begin()->second.file.string(), ": ", found.begin()->first,
                   " has no place in the model that config.json describes");
  }
  return located;
}

}  // namespace rankherd
