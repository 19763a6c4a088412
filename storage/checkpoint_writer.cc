#include "storage/checkpoint_writer.h"

#include "absl/strings/str_format.h"
#include "common/status.h"
#include "rankherd/progress.h"
#include "storage/checkpoint.h"
#include "storage/checkpoint_reader.h"
#include "storage/checksum.h"
#include "storage/safetensors.h"

namespace rankherd {
namespace {

constexpr int64_t kElementsPerWrite = 1 << 18;

std::vector<Slice> SlicesToSave(const WeightLayout& layout) {
  std::vector<Slice> slices = layout.HeldSlices();
  std::erase_if(slices, [&](const Slice& slice) {
    return layout.rank % layout.tensors[slice.tensor].copies != 0 ||
           layout.IsTiedCopy(slice.buffer);
  });
  return slices;
}

// Returns the file's safetensors entries, with names such as "exp_avg/model.norm.weight[0:64,0:1]".
std::vector<NamedShape> EntriesOf(const WeightLayout& layout, const std::vector<Slice>& slices) {
  std::vector<NamedShape> entries;
  for (const std::string_view state : kSavedStates) {
    for (const Slice& slice : slices) {
      const Box& box = slice.box;
      entries.push_back(
          {absl::StrFormat("%s/%s[%d:%d,%d:%d]", state, layout.tensors[slice.tensor].name, box.row,
                           box.row + box.rows, box.column, box.column + box.columns),
           {box.rows, box.columns}});
    }
  }
  return entries;
}

void ListPieces(const WeightLayout& layout, const std::vector<Slice>& slices, int64_t header_bytes,
                stored::CheckpointFile& file) {
  const int64_t each_state = CountElements(slices);
  for (const Slice& slice : Packed(slices)) {
    stored::Piece& piece = *file.add_pieces();
    piece.set_tensor(layout.tensors[slice.tensor].name);
    piece.set_row(slice.box.row);
    piece.set_rows(slice.box.rows);
    piece.set_column(slice.box.column);
    piece.set_columns(slice.box.columns);
    for (int64_t state = 0; state < std::ssize(kSavedStates); ++state)
      piece.add_offsets(header_bytes +
                        (state * each_state + slice.offset) * int64_t{sizeof(float)});
  }
}

}  // namespace

fs::path RankFileIn(const fs::path& folder, std::string_view prefix, int rank) {
  return folder / absl::StrCat(prefix, "rank-", rank, ".safetensors");
}

absl::StatusOr<stored::CheckpointFile> WriteRankFile(const ShardLayout& layout,
                                                     const ShardReader& read, const fs::path& path,
                                                     const std::function<void(int64_t)>& advanced) {
  const WeightLayout& weights = layout.weights();
  const std::vector<Slice> slices = SlicesToSave(weights);
  const std::string header = SafetensorsHeader(EntriesOf(weights, slices));
  RH_TRY(MakeFolders(path.parent_path()));
  RH_ASSIGN(ChecksummedFile file, ChecksummedFile::Create(path));
  RH_TRY(file.Write(header));
  // Writes are buffered, because many slices are small and some have gaps between their rows.
  std::string buffer;
  std::vector<float> values;
  for (size_t state = 0; state < kSavedStates.size(); ++state) {
    for (const Slice& part : InParts(slices, kElementsPerWrite)) {
      values.resize((part.box.rows - 1) * part.stride + part.box.columns);
      RH_TRY(
          read(layout.OffsetOf(state, part.buffer) + part.offset * int64_t{sizeof(float)}, values));
      for (int64_t index = 0; index < part.box.rows; ++index) {
        const auto row = std::span(values).subspan(index * part.stride, part.box.columns);
        if (!AllFinite(row)) return absl::OutOfRangeError(weights.tensors[part.tensor].name);
        buffer.append(reinterpret_cast<const char*>(row.data()), row.size_bytes());
      }
      if (buffer.size() < kElementsPerWrite * sizeof(float)) continue;
      RH_TRY(file.Write(buffer));
      advanced(std::ssize(buffer));
      buffer.clear();
    }
  }
  RH_TRY(file.Write(buffer));
  RH_ASSIGN(stored::CheckpointFile written, file.Finish());
  ListPieces(weights, slices, std::ssize(header), written);
  return written;
}

absl::StatusOr<stored::CheckpointFile> WriteStoredShard(const ModelConfig& config,
                                                        const wire::StoredShard& shard,
                                                        const fs::path& folder) {
  const wire::ShardLabel& label = shard.label();
  const ShardLayout layout(config, label);
  ShardReader intact;
  RH_TRY(WithAnyCopy(shard, [&](const ShardReader& read) -> absl::Status {
    for (size_t state = 0; state < kSavedStates.size(); ++state) {
      for (size_t block = 0; block < layout.blocks(); ++block)
        RH_TRY(ReadBlock(read, layout, label, state, block, [](int64_t, std::span<float>) {}));
    }
    intact = read;
    return absl::OkStatus();
  }));
  const DeclaredWait wait(DeclaredWait::Limit::kIo, "writing " + folder.string());
  absl::StatusOr<stored::CheckpointFile> file = WriteRankFile(
      layout, intact, RankFileIn(folder, FilePrefixOf(label.mesh().role()), label.rank()),
      [](int64_t /*bytes*/) { ReportProgress(); });
  if (!absl::IsOutOfRange(file.status())) return file;
  return absl::OutOfRangeError(absl::StrCat(file.status().message(), " is not finite"));
}

}  // namespace rankherd
