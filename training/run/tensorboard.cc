#include "training/run/tensorboard.h"

#include <fcntl.h>

#include <array>
#include <bit>

#include "absl/crc/crc32c.h"
#include "absl/time/clock.h"
#include "common/status.h"
#include "rankherd/stored/tensorboard.pb.h"

namespace rankherd {
namespace {

template <class Number>
std::string LittleEndian(Number number) {
  static_assert(std::endian::native == std::endian::little);
  const auto bytes = std::bit_cast<std::array<char, sizeof number>>(number);
  return {bytes.begin(), bytes.end()};
}

std::string WithMaskedSum(const std::string& bytes) {
  constexpr uint32_t kMask = 0xa282ead8;
  return bytes +
         LittleEndian(std::rotr(static_cast<uint32_t>(absl::ComputeCrc32c(bytes)), 15) + kMask);
}

// Serializes `event` as a TFRecord: its length and then its bytes, each followed by a masked
// CRC32C.
std::string RecordOf(stored::BoardEvent event) {
  event.set_wall_time(absl::ToDoubleSeconds(absl::Now() - absl::UnixEpoch()));
  const std::string bytes = event.SerializeAsString();
  return WithMaskedSum(LittleEndian<uint64_t>(bytes.size())) + WithMaskedSum(bytes);
}

}  // namespace

absl::StatusOr<EventFile> EventFile::Create(const fs::path& folder, int first_step) {
  RH_TRY(MakeFolders(folder));
  // The file's name contains the time, because TensorBoard reads event files in the order of their
  // names.
  const std::string time = absl::FormatTime("%s.%E6f", absl::Now(), absl::UTCTimeZone());
  RH_ASSIGN(File file, File::Open(folder / absl::StrCat("events.out.tfevents.", time),
                                  O_WRONLY | O_CREAT | O_EXCL));
  stored::BoardEvent version;
  version.set_file_version("brain.Event:2");
  stored::BoardEvent start;
  start.set_step(first_step);
  start.mutable_session()->set_status(stored::BoardEvent::Session::START);
  RH_TRY(file.Write(RecordOf(version) + RecordOf(start)));
  return EventFile(std::move(file));
}

absl::Status EventFile::Add(const Metrics& metrics) const {
  stored::BoardEvent event;
  event.set_step(metrics["step"]);
  for (const auto& [name, value] : metrics.items()) {
    if (name == "step" || !value.is_number() || !std::isfinite(value.get<double>())) continue;
    stored::BoardEvent::Scalars::Scalar& scalar = *event.mutable_summary()->add_scalars();
    scalar.set_tag(name);
    scalar.set_value(value.get<float>());
  }
  return file_.Write(RecordOf(std::move(event)));
}

}  // namespace rankherd
