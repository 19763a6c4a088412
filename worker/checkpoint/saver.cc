#include "worker/checkpoint/saver.h"

#include "absl/strings/str_format.h"
#include "common/status.h"
#include "common/text.h"
#include "rankherd/progress.h"
#include "storage/checkpoint_reader.h"
#include "storage/checksum.h"
#include "storage/safetensors.h"

namespace rankherd {
namespace {

constexpr int64_t kElementsPerTransfer = 1 << 22;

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

// Splits `slices` into parts of at most kElementsPerTransfer elements.
std::vector<Slice> InTransfers(const std::vector<Slice>& slices) {
  std::vector<Slice> parts;
  for (const Slice& slice : slices) {
    for (int64_t first = 0; first < slice.box.elements(); first += kElementsPerTransfer)
      std::ranges::copy(ElementRange({&slice, 1}, first, first + kElementsPerTransfer),
                        std::back_inserter(parts));
  }
  return parts;
}

}  // namespace

Saver::Saver(const WeightLayout& layout, HostMemory& host) {
  const WeightLayout own(layout.config, layout.partition.Divided(), layout.rank);
  while (snapshot_.size() < kSavedStates.size()) snapshot_.push_back(host.Zeros(own, at::kFloat));
}

bool Saver::busy() const {
  return outcome_.valid() &&
         outcome_.wait_for(std::chrono::seconds(0)) != std::future_status::ready;
}

void Saver::Start(std::span<const Weights> states, const fs::path& path) {
  for (size_t state = 0; state < states.size(); ++state) {
    const Weights own = states[state].ViewAs(states[state].layout->partition.Divided());
    for (size_t block = 0; block < own.blocks.size(); ++block) {
      ReportProgress();
      snapshot_[state].blocks[block].copy_(own.blocks[block]);
    }
  }
  written_bytes_ = 0;
  outcome_ = std::async(std::launch::async, &Saver::Write, this, path);
}

// This runs on a background thread. It must not call ReportProgress(), which would hide a hang of
// the main thread, or any LibTorch kernel, which would start a second thread pool.
absl::StatusOr<stored::CheckpointFile> Saver::Write(const fs::path& path) {
  const WeightLayout& layout = *snapshot_.front().layout;
  const std::vector<Slice> slices = SlicesToSave(layout);
  const std::string header = SafetensorsHeader(EntriesOf(layout, slices));
  RH_TRY(MakeFolders(path.parent_path()));
  RH_ASSIGN(ChecksummedFile file, ChecksummedFile::Create(path));
  RH_TRY(file.Write(header));
  // Writes are buffered, because many slices are small and some have gaps between their rows.
  std::string buffer;
  for (const Weights& state : snapshot_) {
    for (const Slice& slice : slices) {
      const float* first = state.blocks[slice.buffer].const_data_ptr<float>() + slice.offset;
      for (int64_t row = 0; row < slice.box.rows; ++row) {
        if (!AllFinite({first + row * slice.stride, static_cast<size_t>(slice.box.columns)}))
          return absl::OutOfRangeError(layout.tensors[slice.tensor].name);
        buffer.append(reinterpret_cast<const char*>(first + row * slice.stride),
                      slice.box.columns * sizeof(float));
        if (buffer.size() < size_t{1} << 20) continue;
        RH_TRY(file.Write(buffer));
        written_bytes_ += std::ssize(buffer);
        buffer.clear();
      }
    }
  }
  RH_TRY(file.Write(buffer));
  RH_ASSIGN(stored::CheckpointFile written, file.Finish());
  ListPieces(layout, slices, std::ssize(header), written);
  return written;
}

wire::SaveProgress Saver::Progress() const {
  wire::SaveProgress progress;
  progress.set_written_bytes(written_bytes_);
  if (!outcome_.valid() || busy()) return progress;
  if (const absl::StatusOr<stored::CheckpointFile>& file = outcome_.get(); file.ok()) {
    *progress.mutable_file() = *file;
  } else if (absl::IsOutOfRange(file.status())) {
    progress.set_non_finite(file.status().message());
  } else {
    progress.set_failure(ValidUtf8(file.status().message()));
  }
  return progress;
}

absl::Status RestoreStates(const fs::path& folder, const stored::RoleState& saved,
                           std::span<const Weights> states) {
  const CheckpointReader reader(folder, saved.files());
  std::vector<float> values;
  for (size_t state = 0; state < states.size(); ++state) {
    const WeightLayout& layout = *states[state].layout;
    for (const Slice& part : InTransfers(layout.HeldSlices())) {
      values.resize(part.box.elements());
      RH_TRY(reader.Read(state, layout, Packed({part}), values));
      ViewOf(states[state].blocks, part)
          .copy_(at::from_blob(values.data(), {part.box.rows, part.box.columns}));
    }
  }
  return absl::OkStatus();
}

}  // namespace rankherd
