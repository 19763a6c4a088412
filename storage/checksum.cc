#include "storage/checksum.h"

#include <fcntl.h>

#include "common/status.h"
#include "rankherd/progress.h"

namespace rankherd {
namespace {

stored::CheckpointFile Summary(const fs::path& path, int64_t bytes, absl::crc32c_t crc) {
  stored::CheckpointFile summary;
  summary.set_name(path.filename().string());
  summary.set_bytes(bytes);
  summary.set_crc32c(static_cast<uint32_t>(crc));
  return summary;
}

}  // namespace

absl::StatusOr<ChecksummedFile> ChecksummedFile::Create(const fs::path& path) {
  RH_ASSIGN(File file, File::Open(path, O_WRONLY | O_CREAT | O_TRUNC));
  return ChecksummedFile(std::move(file));
}

absl::Status ChecksummedFile::Write(std::string_view data) {
  bytes_ += std::ssize(data);
  crc_ = absl::ExtendCrc32c(crc_, data);
  return file_.Write(data);
}

absl::StatusOr<stored::CheckpointFile> ChecksummedFile::Finish() {
  RH_TRY(file_.Sync());
  return Summary(file_.path(), bytes_, crc_);
}

absl::StatusOr<stored::CheckpointFile> ChecksumFile(const fs::path& path) {
  const DeclaredWait wait(DeclaredWait::Limit::kIo, "reading " + path.string());
  RH_ASSIGN(const File file, File::Open(path, O_RDONLY));
  std::string buffer(size_t{1} << 20, '\0');
  absl::crc32c_t crc{0};
  for (int64_t bytes = 0;;) {
    RH_ASSIGN(const int64_t read, file.ReadAt(bytes, buffer.data(), std::ssize(buffer)));
    if (read == 0) return Summary(path, bytes, crc);
    crc = absl::ExtendCrc32c(crc, std::string_view(buffer).substr(0, read));
    bytes += read;
    ReportProgress();
  }
}

absl::Status VerifyFile(const fs::path& folder, const stored::CheckpointFile& written) {
  const std::string path = (folder / written.name()).string();
  const absl::StatusOr<stored::CheckpointFile> found = ChecksumFile(path);
  if (absl::IsNotFound(found.status())) return absl::DataLossError(path + " is missing");
  if (!found.ok()) return absl::DataLossError(found.status().message());
  if (found->bytes() != written.bytes()) {
    return absl::DataLossError(
        absl::StrCat(path, " has ", found->bytes(), " bytes, and had ", written.bytes()));
  }
  if (found->crc32c() != written.crc32c())
    return absl::DataLossError(path + " has another checksum than when it was written");
  return absl::OkStatus();
}

}  // namespace rankherd
