#include "worker/checkpoint/saver.h"

#include "common/status.h"
#include "common/text.h"
#include "storage/checkpoint_reader.h"
#include "storage/checkpoint_writer.h"

namespace rankherd {

bool Saver::busy() const {
  return outcome_.valid() &&
         outcome_.wait_for(std::chrono::seconds(0)) != std::future_status::ready;
}

void Saver::Start(std::shared_ptr<const ShardLayout> layout, Snapshotter::Copy copy,
                  const fs::path& path) {
  written_bytes_ = 0;
  const auto write = [this, layout = std::move(layout),
                      path](Snapshotter::Copy taken) -> absl::StatusOr<stored::CheckpointFile> {
    // The copy is a local variable, so that its buffer is free as soon as the file is written.
    const Snapshotter::Copy held = std::move(taken);
    RH_TRY(held.get());
    return WriteRankFile(*layout, ReaderOf(*held.get()), path,
                         [this](int64_t bytes) { written_bytes_ += bytes; });
  };
  outcome_ = std::async(std::launch::async, write, std::move(copy));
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
  constexpr int64_t kElementsPerTransfer = 1 << 22;
  const CheckpointReader reader(folder, saved.files());
  std::vector<float> values;
  for (size_t state = 0; state < states.size(); ++state) {
    const WeightLayout& layout = *states[state].layout;
    for (const Slice& part : InParts(layout.HeldSlices(), kElementsPerTransfer)) {
      values.resize(part.box.elements());
      RH_TRY(reader.Read(state, layout, Packed({part}), values));
      ViewOf(states[state].blocks, part)
          .copy_(at::from_blob(values.data(), {part.box.rows, part.box.columns}));
    }
  }
  return absl::OkStatus();
}

}  // namespace rankherd
