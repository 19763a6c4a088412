#include "storage/model_folder.h"

#include <fcntl.h>

#include <algorithm>
#include <array>

#include "absl/strings/str_format.h"
#include "common/json_file.h"
#include "common/rpc/token.h"
#include "common/status.h"
#include "models/layout/weight_names.h"
#include "rankherd/progress.h"
#include "re2/re2.h"
#include "storage/safetensors.h"

namespace rankherd {
namespace {

// An ExportedFile has either tensors of the model, or tensors that are copied from other files.
struct ExportedFile {
  struct Part {
    // The index of the part's entry in `entries`.
    size_t entry;
    bool transposed;
  };

  std::string name;
  std::vector<NamedShape> entries;
  int64_t bytes = 0;
  // These two have one element for each part of each entry.
  std::vector<Slice> tensors;
  std::vector<Part> parts;
  std::vector<TensorInFile> copied;
};

// TensorWriter writes the data of one safetensors file. It accepts the values of the file's tensors
// in the model's row-major order, in pieces of any size.
class TensorWriter {
 public:
  TensorWriter(const ExportedFile& exported, const File& file, ExportOptions options)
      : exported_(exported), file_(file), options_(options) {}

  absl::Status Append(std::span<const float> values) {
    while (!values.empty()) {
      const int64_t left = exported_.tensors[tensor_].box.elements() - done_;
      const std::span own = values.first(std::min(left, std::ssize(values)));
      if (options_.only_finite && !AllFinite(own))
        return absl::OutOfRangeError(entry().name + " is not finite");
      RH_TRY(exported_.parts[tensor_].transposed ? AppendTransposed(own) : Write(own));
      values = values.subspan(own.size());
      done_ += std::ssize(own);
      if (std::ssize(own) < left) break;
      ++tensor_;
      done_ = 0;
    }
    return absl::OkStatus();
  }

 private:
  const NamedShape& entry() const { return exported_.entries[exported_.parts[tensor_].entry]; }

  absl::Status Write(std::span<const float> values) const {
    return WriteValues(file_, values, entry().type == StoredType::kBf16);
  }

  // Buffers one expert's matrix at a time, and writes it transposed once it is complete.
  absl::Status AppendTransposed(std::span<const float> values) {
    const int64_t rows = entry().shape[2];
    const int64_t columns = entry().shape[1];
    matrix_.resize(rows * columns);
    for (const float value : values) {
      matrix_[column_ * rows + row_] = value;
      if (++column_ < columns) continue;
      column_ = 0;
      if (++row_ < rows) continue;
      row_ = 0;
      RH_TRY(Write(matrix_));
    }
    return absl::OkStatus();
  }

  const ExportedFile& exported_;
  const File& file_;
  const ExportOptions options_;
  size_t tensor_ = 0;
  int64_t done_ = 0;
  std::vector<float> matrix_;
  // The position of the next value in the expert's matrix, before transposition.
  int64_t row_ = 0;
  int64_t column_ = 0;
};

// Constants stay in fp32. A file has one dtype, so that all of its tensors are aligned.
std::vector<ExportedFile> DivideIntoFiles(const WeightLayout& layout, ExportOptions options) {
  std::vector<ExportedFile> files;
  for (const SavedTensor& tensor : ExportedTensors(layout)) {
    const BlockLayout& block = layout.blocks[layout.tensors[tensor.parts[0].tensor].slice.buffer];
    const StoredType type = block.is_constant ? StoredType::kF32 : options.type();
    const int64_t bytes = CountElements(tensor.parts) * SizeOfElement(type);
    if (files.empty() || files.back().bytes + bytes > options.file_bytes ||
        files.back().entries.back().type != type)
      files.emplace_back();
    ExportedFile& file = files.back();
    std::ranges::copy(tensor.parts, std::back_inserter(file.tensors));
    file.parts.resize(file.tensors.size(), {file.entries.size(), tensor.transposed});
    file.entries.push_back({tensor.name, tensor.shape, type});
    file.bytes += bytes;
  }
  return files;
}

// The widest dtype comes first, so that all tensors are aligned.
ExportedFile FileOfCopies(const LocatedWeights& copied) {
  ExportedFile file;
  for (const int64_t size : {4, 2}) {
    for (const auto& [name, tensor] : copied) {
      if (SizeOfElement(tensor.type) != size) continue;
      file.entries.push_back({name, tensor.shape, tensor.type});
      file.copied.push_back(tensor);
      file.bytes += tensor.bytes;
    }
  }
  return file;
}

absl::Status AppendCopy(const TensorInFile& tensor, const File& file) {
  constexpr int64_t kChunkBytes = 1 << 24;
  RH_ASSIGN(const File source, File::Open(tensor.file, O_RDONLY));
  for (int64_t done = 0; done < tensor.bytes; done += kChunkBytes) {
    const int64_t size = std::min(kChunkBytes, tensor.bytes - done);
    RH_ASSIGN(const std::string bytes, source.ReadAt(tensor.offset + done, size));
    if (std::ssize(bytes) != size)
      return absl::DataLossError(tensor.file.string() + " shrank while it was being read");
    RH_TRY(file.Write(bytes));
    ReportProgress();
  }
  return absl::OkStatus();
}

std::string IndexOfFiles(const std::vector<ExportedFile>& files) {
  nlohmann::json index;
  int64_t total = 0;
  for (const ExportedFile& file : files) {
    for (const NamedShape& tensor : file.entries) index["weight_map"][tensor.name] = file.name;
    total += file.bytes;
  }
  index["metadata"]["total_size"] = total;
  return index.dump(2) + "\n";
}

// Returns the config of a model with a value head, which transformers calls a token classifier.
std::string AsTokenClassifier(const std::string& text) {
  nlohmann::json config = nlohmann::json::parse(text);
  std::string name = config["architectures"].empty() ? "" : config["architectures"].front();
  config["architectures"] = {name.substr(0, name.rfind("For")) + "ForTokenClassification"};
  config["id2label"] = {{"0", "value"}};
  config["label2id"] = {{"value", 0}};
  config["classifier_dropout"] = 0.0;
  config.erase("token_classification_bias");
  return config.dump(2) + "\n";
}

absl::Status WriteFiles(const WeightLayout& layout, FetchBucket fetch, const LocatedWeights& copied,
                        const fs::path& source, const fs::path& folder, ExportOptions options) {
  std::vector<ExportedFile> files = DivideIntoFiles(layout, options);
  if (!copied.empty()) files.push_back(FileOfCopies(copied));
  int number = 0;
  for (ExportedFile& exported : files) {
    exported.name = files.size() == 1
                        ? "model.safetensors"
                        : absl::StrFormat("model-%05d-of-%05d.safetensors", ++number, files.size());
    RH_ASSIGN(const File file, File::Open(folder / exported.name, O_WRONLY | O_CREAT | O_TRUNC));
    RH_TRY(file.Write(SafetensorsHeader(exported.entries)));
    for (const TensorInFile& tensor : exported.copied) RH_TRY(AppendCopy(tensor, file));
    TensorWriter writer(exported, file, options);
    for (const Bucket& bucket : InBuckets(exported.tensors, options.bucket_bytes)) {
      RH_ASSIGN(const std::span<const float> values, fetch(bucket));
      RH_TRY(writer.Append(values));
      ReportProgress();
    }
    RH_TRY(file.Sync());
  }
  RH_ASSIGN(auto descriptions, ReadDescriptions(source, options.bf16));
  if (layout.config.head == Head::kValue)
    descriptions["config.json"] = AsTokenClassifier(descriptions["config.json"]);
  if (files.size() > 1) descriptions["model.safetensors.index.json"] = IndexOfFiles(files);
  return WriteDescriptions(descriptions, folder);
}

// Returns whether two safetensors files have identical headers. Two exports of one run do, and
// files from other sources rarely do.
bool HaveSameHeader(const fs::path& old, const fs::path& exported) {
  const auto header_of = [](const fs::path& path) -> absl::StatusOr<std::string> {
    RH_ASSIGN(const File file, File::Open(path, O_RDONLY));
    int64_t bytes = 0;
    RH_TRY(file.ReadAt(0, &bytes, sizeof(bytes)));
    return file.ReadAt(sizeof(bytes), std::clamp<int64_t>(bytes, 0, kMaxJsonBytes));
  };
  const absl::StatusOr<std::string> header = header_of(exported);
  return header.ok() && header == header_of(old);
}

// Moves the user's files from `old` into `target`, and deletes what the new export replaces: the
// weights of an earlier export, and identical files. A file stays in `old` if `target` has another
// version of it, or if it is a weight file that could be loaded instead of the new weights.
absl::Status KeepUsersFiles(const fs::path& old, const fs::path& target) {
  static constexpr LazyRE2 kWeights = {
      R"((adapter_)?model(-\d{5}-of-\d{5})?\.safetensors(\.index\.json)?)"};
  for (const fs::path& entry : FolderEntries(old)) {
    const fs::path twin = target / entry.filename();
    const bool is_of_weights = RE2::FullMatch(entry.filename().string(), *kWeights);
    const auto is_replaced = [&] {
      if (is_of_weights && entry.extension() != ".json") return HaveSameHeader(entry, twin);
      const absl::StatusOr<std::string> contents = ReadFile(entry, kMaxJsonBytes);
      return contents.ok() && contents == ReadFile(twin, kMaxJsonBytes);
    };
    if (Exists(twin) && is_replaced()) {
      RH_TRY(RemoveTree(entry));
    } else if (!Exists(twin) && !is_of_weights) {
      RH_TRY(Rename(entry, twin));
    } else if (Exists(entry / ".") && Exists(twin / ".")) {
      RH_TRY(KeepUsersFiles(entry, twin));
    }
  }
  std::error_code not_empty;
  fs::remove(old, not_empty);
  return absl::OkStatus();
}

}  // namespace

std::vector<Bucket> InBuckets(std::span<const Slice> tensors, int64_t bucket_bytes) {
  std::vector<Bucket> buckets;
  const int64_t step = bucket_bytes / int64_t{sizeof(float)};
  for (int64_t first = 0; first < CountElements(tensors); first += step)
    buckets.push_back(Packed(ElementRange(tensors, first, first + step)));
  return buckets;
}

std::vector<Bucket> BucketsOfModel(const WeightLayout& layout, ExportOptions options) {
  std::vector<Bucket> buckets;
  for (const ExportedFile& file : DivideIntoFiles(layout, options))
    std::ranges::move(InBuckets(file.tensors, options.bucket_bytes), std::back_inserter(buckets));
  return buckets;
}

std::vector<std::string> DescriptionsIn(const fs::path& model) {
  static constexpr std::array kCompanions = {"added_tokens.json",
                                             "chat_template.jinja",
                                             "chat_template.json",
                                             "generation_config.json",
                                             "merges.txt",
                                             "preprocessor_config.json",
                                             "processor_config.json",
                                             "special_tokens_map.json",
                                             "tokenizer.json",
                                             "tokenizer.model",
                                             "tokenizer_config.json",
                                             "video_preprocessor_config.json",
                                             "vocab.json"};
  std::vector<std::string> names = {"config.json"};
  std::ranges::copy_if(kCompanions, std::back_inserter(names),
                       [&](const char* name) { return Exists(model / name); });
  for (const fs::path& file : FolderEntries(model / "additional_chat_templates")) {
    if (file.extension() == ".jinja") names.push_back(file.lexically_relative(model));
  }
  return names;
}

absl::StatusOr<std::map<std::string, std::string>> ReadDescriptions(const fs::path& model,
                                                                    bool bf16) {
  RH_ASSIGN(nlohmann::json config, ReadJsonObject(model / "config.json"));
  // transformers 4 reads the first, and 5 the second.
  config["torch_dtype"] = config["dtype"] = bf16 ? "bfloat16" : "float32";
  for (const char* part : {"text_config", "vision_config"}) {
    if (config.contains(part) && config[part].is_object())
      config[part]["torch_dtype"] = config[part]["dtype"] = config["dtype"];
  }
  std::map<std::string, std::string> files = {{"config.json", config.dump(2) + "\n"}};

  for (const std::string& name : DescriptionsIn(model)) {
    if (files.contains(name)) continue;
    RH_ASSIGN(files[name], ReadFile(model / name, kMaxJsonBytes));
  }
  return files;
}

absl::Status WriteDescriptions(const std::map<std::string, std::string>& descriptions,
                               const fs::path& folder) {
  for (const auto& [name, contents] : descriptions) {
    RH_TRY(MakeFolders((folder / name).parent_path()));
    RH_TRY(ReplaceFile(folder / name, contents));
  }
  return absl::OkStatus();
}

absl::StatusOr<fs::path> WriteModelFolder(const WeightLayout& layout, FetchBucket fetch,
                                          const LocatedWeights& copied, const fs::path& source,
                                          const fs::path& target, ExportOptions options) {
  return ReplaceFolder(target, [&](const fs::path& folder) {
    return WriteFiles(layout, fetch, copied, source, folder, options);
  });
}

absl::StatusOr<fs::path> ReplaceFolder(const fs::path& target,
                                       absl::FunctionRef<absl::Status(const fs::path&)> write) {
  const DeclaredWait wait(DeclaredWait::Limit::kIo, "writing " + target.string());
  // If `target` is a symbolic link, for example to another disk, the link is kept and the folder
  // that it points to is replaced.
  std::error_code unresolved;
  fs::path real = fs::canonical(target, unresolved);
  if (unresolved) real = target;
  const RE2 leftover(RE2::QuoteMeta(real.filename().string()) + R"(\.[0-9a-f]{8}\.partial)");
  for (const fs::path& entry : FolderEntries(real.parent_path())) {
    if (RE2::FullMatch(entry.filename().string(), leftover)) RemoveTree(entry).IgnoreError();
  }
  const fs::path partial =
      absl::StrCat(real.string(), ".", RandomSecret().substr(0, 8), ".partial");
  RH_TRY(MakeFolders(partial));
  if (absl::Status written = write(partial); !written.ok()) {
    RemoveTree(partial).IgnoreError();
    return written;
  }
  const fs::path old = UnusedPath(real.string() + ".earlier");
  if (Exists(real)) RH_TRY(Rename(real, old));
  RH_TRY(Rename(partial, real));
  if (Exists(old / ".")) RH_TRY(KeepUsersFiles(old, real));
  return Exists(old) ? old : fs::path();
}

}  // namespace rankherd
