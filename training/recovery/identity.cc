#include "training/recovery/identity.h"

#include <fcntl.h>

#include <atomic>
#include <set>
#include <thread>

#include "absl/crc/crc32c.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "common/json_file.h"
#include "common/status.h"
#include "job/files/data_files.h"
#include "job/gangs.h"
#include "models/layers/layer_kinds.h"
#include "models/trained_parts.h"
#include "rankherd/progress.h"
#include "storage/checksum.h"
#include "storage/weight_files.h"

namespace rankherd {
namespace {

std::string Hex(absl::crc32c_t crc) { return absl::StrFormat("%08x", static_cast<uint32_t>(crc)); }

std::string Describe(const Rope& rope) {
  // The RoPE frequencies are rounded, because their last digits depend on the machine's `pow`.
  std::string frequencies;
  for (const float frequency : rope.frequencies)
    absl::StrAppendFormat(&frequencies, "%.5g ", frequency);
  return absl::StrFormat("%s with factor %.5g",
                         Hex(absl::ComputeCrc32c(frequencies + absl::StrJoin(rope.axes, " "))),
                         rope.attention_factor);
}

std::string Describe(const std::vector<Rope>& ropes) {
  std::vector<std::string> texts;
  for (const Rope& rope : ropes) {
    texts.push_back(Describe(rope));
    if (rope.short_positions) texts.push_back(Describe(Rope{rope.long_frequencies}));
  }
  return absl::StrJoin(texts, ", and ");
}

// Lists each kind of layer once, and gives a checksum of their order.
std::string DescribeLayers(const ModelConfig& config) {
  const auto describe = [](const auto& spec) { return rankherd::Describe(spec); };
  std::set<std::string> kinds;
  absl::crc32c_t order{0};
  for (const LayerSpec& layer : config.layers) {
    const std::string kind =
        std::visit(describe, layer.mixer) + ", then " + std::visit(describe, layer.mlp);
    order = absl::ExtendCrc32c(order, kind);
    kinds.insert(kind);
  }
  return absl::StrCat(absl::StrJoin(kinds, "; "), " (in the order ", Hex(order), ")");
}

std::string Describe(const VisionConfig& vision) {
  return absl::StrFormat(
      "%d heads, merge %d, window %d, full layers [%s], deep layers [%s], rope %s, tokens "
      "%d/%d/%d, "
      "mean [%s], deviation [%s]",
      vision.heads, vision.merge, vision.window, absl::StrJoin(vision.full_layers, " "),
      absl::StrJoin(vision.deepstack_layers, " "), Describe(vision.rope), vision.start_token,
      vision.image_token, vision.end_token, absl::StrJoin(vision.images.mean, " "),
      absl::StrJoin(vision.images.deviation, " "));
}

// TensorChecksums has two CRC32C checksums of a tensor. `start` covers its first kStartBytes bytes,
// and `all` covers every byte.
struct TensorChecksums {
  // Checkpoints in the oldest format store only a checksum over this many bytes at the start of
  // each tensor.
  static constexpr int64_t kStartBytes = 4096;

  absl::Status Read(const TensorInFile& tensor, std::string& buffer) {
    RH_ASSIGN(const File file, File::Open(tensor.file, O_RDONLY));
    for (int64_t done = 0; done < tensor.bytes; done += std::ssize(buffer), ReportProgress()) {
      RH_ASSIGN(const int64_t read, file.ReadAt(tensor.offset + done, buffer.data(),
                                                std::min(std::ssize(buffer), tensor.bytes - done)));
      const std::string_view bytes(buffer.data(), read);
      if (done == 0) start = absl::ComputeCrc32c(bytes.substr(0, kStartBytes));
      all = absl::ExtendCrc32c(all, bytes);
    }
    return absl::OkStatus();
  }

  absl::crc32c_t start{0};
  absl::crc32c_t all{0};
  absl::Status status;
};

using ChecksumsByTensor = std::vector<std::pair<const TensorInFile*, TensorChecksums*>>;

// Checksums the tensors on several threads, because a network file system gives a single reader
// only part of its bandwidth.
void ChecksumInParallel(const ChecksumsByTensor& tensors) {
  constexpr size_t kReaders = 8;
  std::atomic<size_t> next = 0;
  std::vector<std::jthread> readers(std::min(kReaders, tensors.size()));
  for (std::jthread& reader : readers) {
    reader = std::jthread([&] {
      std::string buffer(size_t{1} << 20, '\0');
      for (size_t i = next++; i < tensors.size(); i = next++)
        tensors[i].second->status = tensors[i].second->Read(*tensors[i].first, buffer);
    });
  }
}

absl::Status AddWeights(const fs::path& model, const ModelConfig& config, Identity& identity) {
  RH_ASSIGN(const auto tensors, LocateWeights(model, WeightLayout(config)));
  // The experts of a layer share one name, so each entry needs checksums of its own.
  std::map<const TensorInFile*, TensorChecksums> sums;
  std::map<fs::path, ChecksumsByTensor> files;
  for (const auto& [name, tensor] : tensors)
    files[tensor.file].emplace_back(&tensor, &sums[&tensor]);
  for (const auto& [file, own] : files) {
    const DeclaredWait wait(DeclaredWait::Limit::kIo, "reading " + file.string());
    ChecksumInParallel(own);
  }
  absl::crc32c_t starts{0};
  absl::crc32c_t all{0};
  for (const auto& [name, tensor] : tensors) {
    const TensorChecksums& own = sums[&tensor];
    RH_TRY(own.status);
    starts =
        absl::ConcatCrc32c(starts, own.start, std::min(tensor.bytes, TensorChecksums::kStartBytes));
    all = absl::ConcatCrc32c(all, own.all, tensor.bytes);
  }
  identity["the checksum of the model's weights"] = Hex(starts);
  identity[kWeightsChecksum] = Hex(all);
  return absl::OkStatus();
}

// Adds checksums of the tokenizer's vocabulary and rules to `identity`. They are computed from the
// parsed JSON, so the formatting of tokenizer.json does not affect them.
absl::Status AddTokenizer(const fs::path& model, Identity& identity) {
  RH_ASSIGN(nlohmann::json tokenizer, ReadJsonObject(model / "tokenizer.json"));
  absl::crc32c_t crc = absl::ComputeCrc32c(tokenizer["model"]["vocab"].dump());
  for (nlohmann::json& token : tokenizer["added_tokens"])
    crc = absl::ExtendCrc32c(crc, token["id"].dump() + token["content"].dump());
  identity["the checksum of the tokenizer's vocabulary"] = Hex(crc);
  // Older versions of the `tokenizers` library save a BPE merge as one string, and newer ones save
  // it as a pair. Both are reduced to the same text here.
  const std::string merges = absl::StrReplaceAll(tokenizer["model"]["merges"].dump(),
                                                 {{"[", ""}, {"]", ""}, {"\"", ""}, {",", " "}});
  identity["the checksum of the tokenizer's rules"] = Hex(absl::ComputeCrc32c(
      tokenizer["normalizer"].dump() + tokenizer["pre_tokenizer"].dump() + merges));
  return absl::OkStatus();
}

absl::Status AddData(const v1::JobSpec& spec, const JobInputs& inputs, Identity& identity) {
  identity["the count of usable rows"] = absl::StrCat(inputs.prompt_count());
  identity["data.shuffle"] = spec.data().shuffle() ? "true" : "false";
  identity["seed"] = absl::StrCat(spec.seed());
  if (inputs.config().vision && !IsSupervised(spec)) {
    // The checksum leaves out the images' bytes, so that the user can repair a damaged image and
    // still resume.
    identity["the checksum of data.train without its pixels"] =
        Hex(absl::crc32c_t(inputs.text_checksum()));
    return absl::OkStatus();
  }
  int64_t bytes = 0;
  absl::crc32c_t crc{0};
  for (const std::string& path : TrainFiles(spec)) {
    RH_ASSIGN(const stored::CheckpointFile file, ChecksumFile(inputs.Pinned(path)));
    bytes += file.bytes();
    crc = absl::ConcatCrc32c(crc, absl::crc32c_t(file.crc32c()), file.bytes());
  }
  identity["the size of data.train"] = absl::StrCat(bytes, " bytes");
  identity["the checksum of data.train"] = Hex(crc);
  return absl::OkStatus();
}

}  // namespace

Identity IdentityOf(const ModelConfig& config) {
  const MoeSpec experts = config.experts() != nullptr ? *config.experts() : MoeSpec();
  return {{"the model's shape", config.sizes},
          {"the model's layers", DescribeLayers(config)},
          {"the model's rms_norm_eps", absl::StrCat(config.norm_eps)},
          {"the model's rope", Describe(config.ropes)},
          {"the model's tie_word_embeddings", config.tied_embeddings ? "true" : "false"},
          {"the model's pad_token_id",
           config.padding_token ? absl::StrCat(*config.padding_token) : "null"},
          {"the model's choice of experts",
           absl::StrFormat("%d of %d, %s", experts.per_token, experts.count,
                           experts.normalized ? "normalized" : "not normalized")},
          {"policy.lora", DescribeLora(config)},
          {"the model's vision tower", config.vision ? Describe(*config.vision) : "none"}};
}

absl::StatusOr<Identity> IdentityOfWeights(const fs::path& model, const ModelConfig& config) {
  Identity identity;
  RH_TRY(AddWeights(model, config, identity));
  return identity;
}

absl::StatusOr<Identity> IdentityOfModel(const fs::path& model, const ModelConfig& config) {
  RH_ASSIGN(Identity identity, IdentityOfWeights(model, config));
  identity.merge(IdentityOf(config));
  return identity;
}

Identity WithoutData(Identity identity) {
  std::erase_if(identity, [](const auto& property) {
    const std::string& name = property.first;
    return absl::StrContains(name, "data.") || name == "the count of usable rows" ||
           name == "seed" || name == "algorithm";
  });
  return identity;
}

absl::StatusOr<Identity> IdentityOf(const v1::JobSpec& spec, const JobInputs& inputs) {
  const fs::path model = inputs.model().folder();
  RH_ASSIGN(Identity identity, IdentityOfModel(model, inputs.config()));
  RH_TRY(AddTokenizer(model, identity));
  identity["the model's end-of-sequence tokens"] = absl::StrJoin(inputs.stop_tokens(), " ");
  // freeze_vision may not change on resume. AdamW has one step count for all parameters, and that
  // count would be wrong for a vision tower that was frozen for some of the steps.
  if (inputs.config().vision)
    identity["policy.freeze_vision"] = inputs.config().vision->frozen ? "true" : "false";
  identity["algorithm"] = IsSupervised(spec) || HasCritic(spec) ? spec.algorithm() : "grpo";
  RH_TRY(AddData(spec, inputs, identity));
  return identity;
}

}  // namespace rankherd
