#include "storage/adapter_folder.h"

#include <fcntl.h>

#include <algorithm>

#include "common/status.h"
#include "models/layout/weight_names.h"
#include "models/trained_parts.h"
#include "rankherd/progress.h"
#include "storage/safetensors.h"

namespace rankherd {
namespace {

std::vector<float> TransposeOf(const std::vector<float>& matrix, size_t rows) {
  std::vector<float> transposed(matrix.size());
  const size_t columns = matrix.size() / rows;
  for (size_t i = 0; i < matrix.size(); ++i)
    transposed[i % columns * rows + i / columns] = matrix[i];
  return transposed;
}

absl::Status WriteAdapterFiles(const WeightLayout& layout, const AdapterValues& adapters,
                               const fs::path& folder, ExportOptions options) {
  std::vector<NamedShape> shapes;
  for (const SavedTensor& saved : SavedAdapters(layout))
    shapes.push_back({saved.name, saved.shape, options.type()});
  RH_ASSIGN(const File file,
            File::Open(folder / kAdapterWeightsFile, O_WRONLY | O_CREAT | O_TRUNC));
  RH_TRY(file.Write(SafetensorsHeader(shapes)));
  for (const ShardedTensor& tensor : layout.adapter_tensors()) {
    const std::vector<float>& values = adapters.at(tensor.slice.tensor);
    if (options.only_finite && !AllFinite(values))
      return absl::OutOfRangeError(tensor.name + " is not finite");
    RH_TRY(WriteValues(file, tensor.is_experts ? TransposeOf(values, tensor.shape[0]) : values,
                       options.bf16));
    ReportProgress();
  }
  return file.Sync();
}

}  // namespace

std::vector<Bucket> BucketsOfAdapters(const WeightLayout& layout, ExportOptions options) {
  std::vector<Slice> tensors;
  for (const ShardedTensor& tensor : layout.adapter_tensors())
    tensors.push_back({.tensor = tensor.slice.tensor, .box = tensor.whole()});
  return InBuckets(tensors, options.bucket_bytes);
}

absl::StatusOr<AdapterValues> FetchAdapters(const WeightLayout& layout, FetchBucket fetch,
                                            ExportOptions options) {
  AdapterValues adapters;
  for (const Bucket& bucket : BucketsOfAdapters(layout, options)) {
    RH_ASSIGN(const std::span<const float> values, fetch(bucket));
    for (const Slice& slice : bucket) {
      std::ranges::copy(values.subspan(slice.offset, slice.box.elements()),
                        std::back_inserter(adapters[slice.tensor]));
    }
    ReportProgress();
  }
  return adapters;
}

absl::StatusOr<std::vector<float>> ReadAdapter(const LocatedWeights& located,
                                               const ShardedTensor& tensor) {
  std::vector<float> values(tensor.whole().elements());
  RH_TRY(ReadBox(located, tensor.name, tensor.whole(), values));
  if (!AllFinite(values)) return Invalid("the adapter's ", tensor.name, " is not finite");
  return tensor.is_experts ? TransposeOf(values, values.size() / tensor.shape[0]) : values;
}

absl::StatusOr<fs::path> WriteAdapterFolder(const WeightLayout& layout,
                                            const AdapterValues& adapters, const ExportPlan& plan) {
  return ReplaceFolder(plan.adapter, [&](const fs::path& folder) -> absl::Status {
    RH_TRY(WriteAdapterFiles(layout, adapters, folder, plan.options));
    RH_ASSIGN(auto descriptions, ReadDescriptions(plan.descriptions));
    // transformers takes a folder that has config.json for a whole model.
    descriptions.erase("config.json");
    descriptions[kAdapterConfigFile] = PeftConfigOf(layout.config, plan.base_name);
    descriptions[kBaseChecksumFile] = plan.base_checksum + "\n";
    return WriteDescriptions(descriptions, folder);
  });
}

void MergeAdapter(const WeightLayout& layout, const AdapterValues& adapters, const Slice& slice,
                  std::span<float> values) {
  const ShardedTensor& tensor = layout.tensors[slice.tensor];
  if (!tensor.factors || !layout.config.lora) return;
  const std::vector<float>& a = adapters.at(tensor.factors->first);
  const std::vector<float>& b = adapters.at(tensor.factors->second);
  const int64_t rank = layout.config.lora->rank;
  const int64_t width = tensor.whole().columns;
  const Box& box = slice.box;
  // The product is summed on its own, because its terms are too small to survive being added to the
  // weight one by one.
  std::vector<float> product(box.columns);
  for (int64_t row = box.row; row < box.row + box.rows; ++row) {
    const int64_t expert = tensor.is_experts ? row / tensor.shape[1] : 0;
    std::ranges::fill(product, 0);
    for (int64_t k = 0; k < rank; ++k) {
      const float factor = static_cast<float>(layout.config.lora->scale()) * b[row * rank + k];
      const float* const terms = &a[(expert * rank + k) * width + box.column];
      for (int64_t i = 0; i < box.columns; ++i) product[i] += factor * terms[i];
    }
    for (int64_t i = 0; i < box.columns; ++i)
      values[(row - box.row) * box.columns + i] += product[i];
  }
}

}  // namespace rankherd
