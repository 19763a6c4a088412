#include "storage/safetensors.h"

#include <array>
#include <bit>
#include <functional>
#include <numeric>

#include "common/math.h"
#include "nlohmann/json.hpp"
#include "sharding/slice.h"

namespace rankherd {

std::string SafetensorsHeader(const std::vector<NamedShape>& tensors) {
  constexpr std::array kTypeNames = {"F32", "F16", "BF16"};
  nlohmann::json entries = {{"__metadata__", {{"format", "pt"}}}};
  int64_t offset = 0;
  for (const auto& [name, shape, type] : tensors) {
    const int64_t bytes =
        std::reduce(shape.begin(), shape.end(), SizeOfElement(type), std::multiplies());
    entries[name] = {{"dtype", kTypeNames.at(static_cast<size_t>(type))},
                     {"shape", shape},
                     {"data_offsets", {offset, offset + bytes}}};
    offset += bytes;
  }
  std::string json = entries.dump();
  json.resize(RoundUp(std::ssize(json), 8), ' ');  // The padding aligns the data to 8 bytes.
  const uint64_t size = json.size();
  return std::string(reinterpret_cast<const char*>(&size), sizeof size) + json;
}

absl::Status WriteValues(const File& file, std::span<const float> values, bool bf16) {
  if (!bf16) return file.Write({reinterpret_cast<const char*>(values.data()), values.size_bytes()});
  std::vector<uint16_t> rounded(values.size());
  for (size_t i = 0; i < values.size(); ++i) {
    const auto bits = std::bit_cast<uint32_t>(values[i]);
    rounded[i] = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  }
  return file.Write({reinterpret_cast<const char*>(rounded.data()), 2 * rounded.size()});
}

bool AllFinite(std::span<const float> values) {
  constexpr uint32_t kExponent = 0x7f800000;
  // The loop has no early exit, so that the compiler vectorizes it.
  uint32_t any = 0;
  for (const float value : values)
    any |= (std::bit_cast<uint32_t>(value) & kExponent) == kExponent ? 1 : 0;
  return any == 0;
}

}  // namespace rankherd
