#include "storage/safetensors.h"

#include <functional>
#include <numeric>

#include "nlohmann/json.hpp"
#include "plan/slice.h"

namespace rankherd {

std::string SafetensorsHeader(const std::vector<NamedShape>& tensors) {
  nlohmann::json entries = {{"__metadata__", {{"format", "pt"}}}};
  int64_t offset = 0;
  for (const auto& [name, shape] : tensors) {
    const int64_t bytes =
        std::reduce(shape.begin(), shape.end(), int64_t{sizeof(float)}, std::multiplies());
    entries[name] = {
        {"dtype", "F32"}, {"shape", shape}, {"data_offsets", {offset, offset + bytes}}};
    offset += bytes;
  }
  std::string json = entries.dump();
  json.resize(RoundUp(std::ssize(json), 8), ' ');  // Aligns the data.
  const uint64_t size = json.size();
  return std::string(reinterpret_cast<const char*>(&size), sizeof size) + json;
}

}  // namespace rankherd
