#include "storage/weight_files.h"

#include <fcntl.h>

#include <algorithm>
#include <bit>
#include <cstring>
#include <ranges>
#include <set>

#include "absl/strings/str_join.h"
#include "common/file.h"
#include "common/json_file.h"
#include "common/status.h"
#include "models/layout/weight_names.h"
#include "models/trained_parts.h"
#include "rankherd/progress.h"

namespace rankherd {
namespace {

using TensorIndex = std::map<std::string, TensorInFile>;

// Parses one entry of a safetensors header. It throws nlohmann::json::exception if the entry is
// malformed.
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
  // The size is computed as a double, so that a corrupt shape cannot overflow an integer.
  auto bytes = static_cast<double>(SizeOfElement(tensor.type));
  for (const int64_t size : tensor.shape) bytes *= static_cast<double>(size);
  if (bytes != static_cast<double>(end - begin))
    return Invalid("has a size that does not fit its shape");
  tensor.offset = data_start + begin;
  tensor.bytes = end - begin;
  return tensor;
}

bool IsUnused(const std::string& name, const ModelConfig& config) {
  return std::ranges::any_of(config.files.unused,
                             [&](const std::string& prefix) { return name.starts_with(prefix); });
}

// Adds the file's entries to `tensors`. Those that the model uses get the layout's names.
absl::Status ReadHeader(const fs::path& path, const ModelConfig& config, TensorIndex& tensors) {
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
    // Old Hugging Face checkpoints also store RoPE's frequencies, which are computed from the
    // config instead.
    if (name == "__metadata__" || name.ends_with("rotary_emb.inv_freq")) continue;
    absl::StatusOr<TensorInFile> tensor;
    try {
      tensor = ReadEntry(entry, 8 + header_size, file_size - 8 - header_size);
    } catch (const nlohmann::json::exception&) {
      tensor = Invalid("has a damaged entry in the header");
    }
    if (!tensor.ok()) return Invalid(path.string(), ": ", name, " ", tensor.status().message());
    tensor->file = path;
    tensors[IsUnused(name, config) ? name : WithUsualPrefix(name, config)] = *std::move(tensor);
  }
  return absl::OkStatus();
}

absl::StatusOr<TensorIndex> ReadHeaders(const fs::path& folder, const ModelConfig& config) {
  RH_ASSIGN(const std::set<fs::path> files, ListWeightFiles(folder));
  TensorIndex found;
  for (const fs::path& file : files) {
    if (const absl::Status status = ReadHeader(file, config, found); !status.ok())
      return Invalid(status.message());
  }
  return found;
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

// Removes the entry for `wanted` from `found` and returns it. A missing entry or a wrong shape is
// an error.
absl::StatusOr<TensorInFile> TakeEntry(const SavedTensor& wanted, const fs::path& folder,
                                       TensorIndex& found) {
  auto entry = found.extract(wanted.name);
  if (!entry) {
    return Invalid(folder.string(), ": the weights lack ", wanted.name,
                   ", which config.json calls for");
  }
  if (entry.mapped().shape != wanted.shape) {
    return Invalid(entry.mapped().file.string(), ": ", wanted.name, " has shape [",
                   absl::StrJoin(entry.mapped().shape, ", "), "], but config.json calls for [",
                   absl::StrJoin(wanted.shape, ", "), "]");
  }
  entry.mapped().box = wanted.parts.front().box;
  return std::move(entry.mapped());
}

// Works like TakeEntry(), for one of the tensors that `entry` holds. The rest of a fused entry goes
// back into `found`, for its other parts.
absl::StatusOr<TensorInFile> TakeTensor(const ShardedTensor& tensor, const SavedTensor& entry,
                                        const fs::path& folder, TensorIndex& found) {
  RH_ASSIGN(TensorInFile part, TakeEntry(entry, folder, found));
  if (!tensor.fused) return part;
  const int64_t first_row = tensor.fused->first_row;
  if (first_row + tensor.whole().rows < entry.shape[0]) found[entry.name] = part;
  const int64_t row_bytes = part.bytes / entry.shape[0];
  part.box = tensor.whole();
  part.offset += first_row * row_bytes;
  part.bytes = part.box.rows * row_bytes;
  return part;
}

// Returns whether the files store each stacked expert's matrix transposed, as transformers 4 does.
// The shapes always tell, because gate_up_proj and down_proj cannot both be square.
bool HasTransposedExperts(const WeightLayout& layout, const TensorIndex& found) {
  return std::ranges::any_of(layout.model_tensors(), [&](const ShardedTensor& tensor) {
    const auto entry = found.find(tensor.name);
    const std::vector<int64_t>& shape = tensor.shape;
    return tensor.is_experts && entry != found.end() && shape[1] != shape[2] &&
           entry->second.shape == std::vector{shape[0], shape[2], shape[1]};
  });
}

absl::StatusOr<std::vector<TensorInFile>> TakeTransposed(const ShardedTensor& experts,
                                                         const fs::path& folder,
                                                         TensorIndex& found) {
  RH_ASSIGN(TensorInFile part, TakeEntry(SavedTransposed(experts), folder, found));
  part.transposed = true;
  part.bytes /= experts.shape[0];
  part.box.rows = experts.shape[1];
  std::vector<TensorInFile> parts(experts.shape[0], part);
  for (int64_t expert = 0; expert < experts.shape[0]; ++expert) {
    parts[expert].offset += expert * part.bytes;
    parts[expert].box.row = expert * part.box.rows;
  }
  return parts;
}

absl::StatusOr<std::vector<TensorInFile>> TakeParts(const ShardedTensor& tensor, bool transposed,
                                                    const fs::path& folder, TensorIndex& found) {
  const bool apart = tensor.is_experts && !found.contains(tensor.name);
  if (tensor.is_experts && !apart && transposed) return TakeTransposed(tensor, folder, found);
  std::vector<TensorInFile> parts;
  for (const SavedTensor& part : apart ? SavedApart(tensor) : std::vector{SavedWhole(tensor)}) {
    RH_ASSIGN(parts.emplace_back(), TakeTensor(tensor, part, folder, found));
  }
  return parts;
}

float ElementAt(const std::string& bytes, StoredType type, int64_t index) {
  const auto load = [&](auto value) {
    std::memcpy(&value, &bytes[index * sizeof value], sizeof value);
    return value;
  };
  if (type == StoredType::kBf16) return std::bit_cast<float>(uint32_t{load(uint16_t())} << 16);
  return type == StoredType::kF32 ? load(float()) : static_cast<float>(load(_Float16()));
}

}  // namespace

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

absl::StatusOr<LocatedWeights> LocateWeights(const fs::path& folder, const WeightLayout& layout) {
  RH_ASSIGN(TensorIndex found, ReadHeaders(folder, layout.config));
  std::erase_if(found, [&](const auto& entry) { return IsUnused(entry.first, layout.config); });
  // A tied embedding may be saved as embed_tokens, as lm_head, or as both. A model with another
  // head has no other use for lm_head.
  if (layout.config.tied_embeddings || layout.config.head != Head::kLanguage) {
    if (auto head = found.extract("lm_head.weight")) {
      const auto [embedding, only_copy] =
          found.try_emplace(layout.config.files.prefix + "embed_tokens.weight", head.mapped());
      if (!only_copy && layout.config.tied_embeddings)
        RH_TRY(RequireSameTensor(embedding->second, head.mapped()));
    }
  }

  const bool transposed = HasTransposedExperts(layout, found);
  LocatedWeights located;
  for (const ShardedTensor& tensor : layout.model_tensors()) {
    const bool may_be_absent = tensor.name == "score.bias" ||
                               (tensor.name == "score.weight" && layout.config.has_new_head);
    if (may_be_absent && !found.contains(tensor.name)) continue;
    RH_ASSIGN(std::vector<TensorInFile> parts, TakeParts(tensor, transposed, folder, found));
    for (TensorInFile& part : parts) located.emplace(tensor.name, std::move(part));
  }
  if (!found.empty()) {
    return Invalid(found.begin()->second.file.string(), ": ", found.begin()->first,
                   " has no place in the model that config.json describes");
  }
  return located;
}

absl::StatusOr<LocatedWeights> LocateAdapters(const fs::path& folder, const WeightLayout& layout) {
  TensorIndex found;
  if (const absl::Status status = ReadHeader(folder / kAdapterWeightsFile, layout.config, found);
      !status.ok())
    return Invalid(status.message());
  LocatedWeights located;
  for (const SavedTensor& saved : SavedAdapters(layout)) {
    for (const Slice& part : saved.parts) {
      const ShardedTensor& tensor = layout.tensors[part.tensor];
      absl::StatusOr<TensorInFile> entry = TakeTensor(tensor, saved, folder, found);
      if (!entry.ok()) return Prefixed("the adapter does not fit the model", entry.status());
      located.emplace(tensor.name, *std::move(entry));
    }
  }
  if (found.empty()) return located;
  return Invalid("the adapter does not fit the model: ", found.begin()->second.file.string(), ": ",
                 found.begin()->first, " is not an adapter of one of the decoder's layers");
}

absl::StatusOr<LocatedWeights> LocateUnused(const fs::path& folder, const ModelConfig& config) {
  RH_ASSIGN(TensorIndex found, ReadHeaders(folder, config));
  std::erase_if(found, [&](const auto& entry) { return !IsUnused(entry.first, config); });
  return LocatedWeights(found.begin(), found.end());
}

absl::Status ReadBox(const LocatedWeights& located, const std::string& name, const Box& box,
                     std::span<float> values) {
  const auto [begin, end] = located.equal_range(name);
  for (const auto& [same_name, part] : std::ranges::subrange(begin, end)) {
    const Box common = Intersection(box, part.box);
    if (common.elements() == 0) continue;
    const auto index_of = [&](int64_t row, int64_t column) {
      row -= part.box.row;
      return part.transposed ? column * part.box.rows + row : row * part.box.columns + column;
    };
    const int64_t first = index_of(common.row, common.column);
    const int64_t last = index_of(common.row + common.rows - 1, common.column + common.columns - 1);
    const int64_t size = SizeOfElement(part.type);
    const DeclaredWait wait(DeclaredWait::Limit::kIo, "reading " + part.file.string());
    RH_ASSIGN(const File file, File::Open(part.file, O_RDONLY));
    RH_ASSIGN(const std::string bytes,
              file.ReadAt(part.offset + first * size, (last + 1 - first) * size));
    if (std::ssize(bytes) != (last + 1 - first) * size)
      return absl::DataLossError(part.file.string() + " shrank while it was being read");
    for (int64_t row = common.row; row < common.row + common.rows; ++row) {
      for (int64_t column = common.column; column < common.column + common.columns; ++column) {
        values[(row - box.row) * box.columns + column - box.column] =
            ElementAt(bytes, part.type, index_of(row, column) - first);
      }
    }
  }
  return absl::OkStatus();
}

}  // namespace rankherd
