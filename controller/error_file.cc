#include "controller/error_file.h"

#include <fcntl.h>

#include <array>

#include "absl/base/no_destructor.h"
#include "absl/strings/str_cat.h"
#include "absl/synchronization/mutex.h"
#include "common/run_files.h"
#include "common/status.h"
#include "common/text.h"

namespace rankherd {
namespace {

// Appends the error, or adds `recovery` to its existing line. An error is identified by its
// timestamp. It may already be in the file if a previous controller was killed after writing it.
absl::Status Write(const Commands::AppendError& append) {
  std::string lines = ReadFile(append.file, 256 << 20).value_or("");
  const size_t at = lines.find(absl::StrCat("\"time\":", ToJson(append.error.time())));
  if (at == std::string::npos) return AppendWhole(append.file, ToJson(append.error) + "\n");
  const size_t end = lines.find("}\n", at);
  if (!append.error.has_recovery() || end == std::string::npos) return absl::OkStatus();
  return ReplaceFile(append.file,
                     lines.insert(end, ",\"recovery\":" + ToJson(append.error.recovery())));
}

}  // namespace

absl::Status AppendErrorOnce(const Commands::AppendError& append) {
  // A job's writes are serialized, because recovering from several errors at once makes several
  // threads edit the same file.
  static absl::NoDestructor<std::array<absl::Mutex, 64>> by_job;
  const absl::MutexLock lock((*by_job)[append.job % by_job->size()]);
  if (append.claimant.empty()) return Write(append);
  const fs::path run = fs::path(append.file).parent_path();
  RH_TRY(File::Open(OwnerFileIn(run), O_RDONLY));
  if (OwnerOf(run).value_or(RunOwner()).job != append.claimant) {
    return absl::FailedPreconditionError(
        absl::StrCat("does not write to ", run.string(), ", which is no longer this job's"));
  }
  absl::Status written = Write(append);
  if (!absl::IsResourceExhausted(written) || append.error.has_recovery()) return written;
  RemoveTree(ReserveFileIn(run, append.claimant)).IgnoreError();
  return Write(append);
}

}  // namespace rankherd
