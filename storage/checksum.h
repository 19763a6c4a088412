// This file computes the CRC32C checksums of files as they are written or read.
#pragma once

#include <string_view>

#include "absl/crc/crc32c.h"
#include "absl/status/statusor.h"
#include "common/file.h"
#include "rankherd/stored/checkpoint.pb.h"

namespace rankherd {

class ChecksummedFile {
 public:
  static absl::StatusOr<ChecksummedFile> Create(const fs::path& path);

  absl::Status Write(std::string_view data);
  // Syncs the file to disk, and returns its name, size and checksum.
  absl::StatusOr<stored::CheckpointFile> Finish();

 private:
  explicit ChecksummedFile(File file) : file_(std::move(file)) {}

  File file_;
  int64_t bytes_ = 0;
  absl::crc32c_t crc_{0};
};

// Reads an existing file, and returns its name, size and checksum. It calls ReportProgress() as it
// reads, so that a large file is not mistaken for a hang.
absl::StatusOr<stored::CheckpointFile> ChecksumFile(const fs::path& path);

// Checks a file in `folder` against its manifest entry. Returns DATA_LOSS, with the file's path, if
// the file is missing or unreadable, or has another size or checksum.
absl::Status VerifyFile(const fs::path& folder, const stored::CheckpointFile& written);

}  // namespace rankherd
