// Files whose contents are summed as they are written or read.
#pragma once

#include <string_view>

#include "absl/crc/crc32c.h"
#include "absl/status/statusor.h"
#include "common/file.h"
#include "rankherd/stored/checkpoint.pb.h"

namespace rankherd {

class SummedFile {
 public:
  static absl::StatusOr<SummedFile> Create(const fs::path& path);

  absl::Status Write(std::string_view data);
  // Once it is on the disk: its name, size and checksum.
  absl::StatusOr<stored::CheckpointFile> Finish();

 private:
  explicit SummedFile(File file) : file_(std::move(file)) {}

  File file_;
  int64_t bytes_ = 0;
  absl::crc32c_t crc_{0};
};

// The same of a file that is there. It reports progress.
absl::StatusOr<stored::CheckpointFile> SumFile(const fs::path& path);

// DATA_LOSS, with the file's path, if it is missing, cannot be read or is not what was written.
absl::Status VerifyFile(const fs::path& folder, const stored::CheckpointFile& written);

}  // namespace rankherd
