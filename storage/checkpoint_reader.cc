#include "storage/checkpoint_reader.h"

#include <fcntl.h>

#include "common/status.h"
#include "models/trained_parts.h"
#include "rankherd/progress.h"
#include "storage/checksum.h"

namespace rankherd {
namespace {

// Reads the slice `from` of the file into the slice `to` of `values`. Both have the same box. The
// offset of `from` counts from byte `start` of the file.
absl::Status ReadRows(const File& file, int64_t start, const Slice& from, const Slice& to,
                      std::span<float> values) {
  const Box& box = from.box;
  const int64_t rows_at_once =
      from.stride == box.columns && to.stride == box.columns ? box.rows : 1;
  const int64_t bytes = rows_at_once * box.columns * int64_t{sizeof(float)};
  for (int64_t row = 0; row < box.rows; row += rows_at_once) {
    const int64_t offset = start + (from.offset + row * from.stride) * int64_t{sizeof(float)};
    RH_ASSIGN(const int64_t read, file.ReadAt(offset, &values[to.offset + row * to.stride], bytes));
    if (read != bytes) return absl::DataLossError(file.path().string() + " is cut short");
  }
  return absl::OkStatus();
}

}  // namespace

CheckpointReader::CheckpointReader(
    fs::path folder, const google::protobuf::RepeatedPtrField<stored::CheckpointFile>& files)
    : folder_(std::move(folder)) {
  for (const stored::CheckpointFile& file : files) {
    for (const stored::Piece& piece : file.pieces())
      by_tensor_[piece.tensor()].push_back({&file, &piece});
  }
}

absl::Status CheckpointReader::Read(size_t state, const WeightLayout& layout,
                                    std::span<const Slice> packed, std::span<float> values) const {
  const DeclaredWait wait(DeclaredWait::Limit::kIo, "reading " + folder_.string());
  for (const Slice& slice : packed) {
    const std::string& name = layout.tensors[slice.tensor].name;
    const auto sources = by_tensor_.find(name);
    int64_t filled = 0;
    for (const auto& [stored, piece] :
         sources == by_tensor_.end() ? std::span<const Source>() : sources->second) {
      const Slice saved = {.box = {piece->row(), piece->rows(), piece->column(), piece->columns()},
                           .stride = piece->columns()};
      const Box common = Intersection(saved.box, slice.box);
      if (common.elements() == 0 || std::cmp_less_equal(piece->offsets_size(), state)) continue;
      RH_ASSIGN(const File file, File::Open(folder_ / stored->name(), O_RDONLY));
      RH_TRY(ReadRows(file, piece->offsets(static_cast<int>(state)), saved.Narrowed(common),
                      slice.Narrowed(common), values));
      filled += common.elements();
      ReportProgress();
    }
    if (filled != slice.box.elements())
      return absl::DataLossError(absl::StrCat(folder_.string(), " does not hold all of ", name));
  }
  return absl::OkStatus();
}

absl::Status ExportCheckpoint(const stored::Checkpoint& manifest, const ExportPlan& plan) {
  const fs::path& checkpoint = plan.descriptions;
  for (const stored::CheckpointFile& file : manifest.files()) RH_TRY(VerifyFile(checkpoint, file));
  RH_ASSIGN(ModelConfig config, ReadModelConfig(checkpoint));
  const WeightLayout layout(ForTraining(std::move(config), manifest.trained()));
  const CheckpointReader reader(checkpoint, manifest.files());
  std::vector<float> values;
  const auto fetch = [&](Bucket bucket) -> absl::StatusOr<std::span<float>> {
    values.resize(CountElements(bucket));
    std::erase_if(bucket, [&](const Slice& slice) { return layout.IsFrozen(slice.tensor); });
    RH_TRY(reader.Read(0, layout, bucket, values));
    return std::span(values);
  };
  return WriteTrainedModel(layout, fetch, plan).status();
}

}  // namespace rankherd
