#include "worker/checkpoint/load.h"

#include <fcntl.h>

#include <ranges>

#include "common/file.h"
#include "common/log.h"
#include "common/math.h"
#include "common/status.h"
#include "models/trained_parts.h"
#include "rankherd/progress.h"
#include "runtime/python_process.h"
#include "storage/weight_files.h"

namespace rankherd {
namespace {

constexpr int64_t kLoadChunkElements = 1 << 22;

Box Transposed(const Box& box) { return {box.column, box.columns, box.row, box.rows}; }

// Reads the rectangle `box` of a stored tensor into `target`. Each row of the stored tensor has
// `width` elements.
absl::Status ReadInto(const TensorInFile& stored, int64_t width, const Box& box,
                      const at::Tensor& target) {
  const at::ScalarType type = stored.type == StoredType::kF32   ? at::kFloat
                              : stored.type == StoredType::kF16 ? at::kHalf
                                                                : at::kBFloat16;
  const DeclaredWait wait(DeclaredWait::Limit::kIo, "reading " + stored.file.string());
  RH_ASSIGN(const File file, File::Open(stored.file, O_RDONLY));
  int64_t row = box.row;
  for (const at::Tensor& chunk : target.split(DivideUp(kLoadChunkElements, box.columns))) {
    const at::Tensor staging = at::empty(chunk.sizes(), type);
    // Full-width rows are contiguous in the file, so they can be read with one call.
    const int64_t rows_at_once = box.columns == width ? chunk.size(0) : 1;
    const int64_t bytes = rows_at_once * box.columns * staging.element_size();
    auto* next = static_cast<char*>(staging.data_ptr());
    for (const int64_t end = row + chunk.size(0); row < end; row += rows_at_once, next += bytes) {
      const int64_t offset = stored.offset + (row * width + box.column) * staging.element_size();
      RH_ASSIGN(const int64_t read, file.ReadAt(offset, next, bytes));
      if (read != bytes)
        return absl::DataLossError(stored.file.string() + " shrank while it was being read");
    }
    chunk.copy_(staging);
    ReportProgress();
  }
  return absl::OkStatus();
}

absl::Status LoadSlices(const Weights& weights, const std::vector<Slice>& slices,
                        const fs::path& folder) {
  RH_ASSIGN(const auto stored, LocateWeights(folder, *weights.layout));
  for (const Slice& slice : slices) {
    const auto [first, end] = stored.equal_range(weights.layout->tensors[slice.tensor].name);
    for (const auto& [name, part] : std::ranges::subrange(first, end)) {
      Box box = Intersection(slice.box, part.box);
      if (box.elements() == 0) continue;
      const at::Tensor target = ViewOf(weights.blocks, slice.Narrowed(box));
      box.row -= part.box.row;
      RH_TRY(part.transposed ? ReadInto(part, part.box.rows, Transposed(box), target.t())
                             : ReadInto(part, part.box.columns, box, target));
    }
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<fs::path> LocalModelFolder(const wire::ModelSource& source) {
  if (source.hub_name().empty()) return source.folder();
  const absl::StatusOr<ModelConfig> config = ReadModelConfig(source.folder(), HeadOf(source));
  if (config.ok() && LocateWeights(source.folder(), WeightLayout(*config)).ok())
    return source.folder();

  const DeclaredWait wait(DeclaredWait::Limit::kIo, "downloading " + source.hub_name());
  RH_ASSIGN(PythonProcess helper,
            PythonProcess::StartHelper([](const std::string& line) { RH_LOG(kInfo, line); }));
  const absl::StatusOr<nlohmann::json> folder = helper.Call(
      "download",
      {{"name", source.hub_name()}, {"revision", source.revision()}, {"weights", true}});
  if (folder.ok()) return folder->get<std::string>();
  if (helper.IsAlive()) return folder.status();
  return ToStatus(MakeError(PythonProcess::KindOf(folder.status(), v1::Error::WORKER_CRASHED),
                            Prefixed("its Python helper", folder.status()).message()));
}

absl::StatusOr<ModelConfig> ReadTrainedConfig(const fs::path& folder,
                                              const wire::ModelSource& source) {
  RH_ASSIGN(ModelConfig config, ReadModelConfig(folder, HeadOf(source)));
  return ForSequencesUpTo(ForTraining(std::move(config), source.trained()),
                          source.longest_sequence());
}

absl::Status LoadInto(const Weights& weights, const fs::path& folder) {
  return LoadSlices(weights, weights.layout->HeldSlices(), folder);
}

absl::Status LoadFrozen(const Weights& weights, const fs::path& folder) {
  std::vector<Slice> frozen = weights.layout->HeldSlices();
  std::erase_if(frozen,
                [&](const Slice& slice) { return !weights.layout->IsFrozen(slice.tensor); });
  return frozen.empty() ? absl::OkStatus() : LoadSlices(weights, frozen, folder);
}

absl::StatusOr<Weights> LoadWeights(const fs::path& folder, at::TensorOptions options,
                                    const Partition& partition, int rank,
                                    const wire::ModelSource& source) {
  RH_ASSIGN(ModelConfig config, ReadTrainedConfig(folder, source));
  Weights weights = Weights::Zeros(WeightLayout(std::move(config), partition, rank), options);
  RH_TRY(LoadInto(weights, folder));
  weights.version = 0;
  return weights;
}

}  // namespace rankherd
