// This file says which parts of a model a job trains: all of it, all but its vision tower, or only
// LoRA adapters that are added to it.
#pragma once

#include <filesystem>
#include <string>

#include "absl/status/statusor.h"
#include "models/model_config.h"
#include "rankherd/stored/checkpoint.pb.h"

namespace rankherd {

// This target stands for every matrix of the decoder's layers, apart from a MoE router.
inline constexpr const char* kAllLoraTargets = "all-linear";

// Returns `model` with its adapters, and with the weights that are not trained marked as frozen.
ModelConfig ForTraining(ModelConfig model, const stored::TrainedParts& parts);

// Returns whether an export may need tensors from the model that the job started from.
bool HasUntrainedTensors(const ModelConfig& model);

// Returns INVALID_ARGUMENT if a target of the model's adapters is not in the model.
absl::Status CheckLoraTargets(const ModelConfig& model);

// Returns the rank, the alpha and the targets as text, or "null" if the model has no adapters.
std::string DescribeLora(const ModelConfig& model);

inline constexpr const char* kAdapterConfigFile = "adapter_config.json";
inline constexpr const char* kAdapterWeightsFile = "adapter_model.safetensors";

// The adapters that rankherd writes have this file too. It holds the checksum of their base's
// weights.
inline constexpr const char* kBaseChecksumFile = "base_model_checksum.txt";

// A PeftFolder describes a folder of LoRA adapters, as the PEFT library saves it.
struct PeftFolder {
  // The path or the hub name of the model that the adapters belong to, or empty if it is not given.
  std::string base;
  stored::Lora lora;
};

// Returns INVALID_ARGUMENT, with the key's name, if the folder uses a feature beyond plain LoRA.
absl::StatusOr<PeftFolder> ReadPeftFolder(const std::filesystem::path& folder);

// Returns the contents of adapter_config.json for a model that has adapters.
std::string PeftConfigOf(const ModelConfig& model, const std::string& base);

}  // namespace rankherd
