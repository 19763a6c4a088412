#include "training/run/start_requests.h"

#include <sys/stat.h>
#include <unistd.h>

#include "absl/crc/crc32c.h"
#include "absl/strings/str_format.h"
#include "rankherd/progress.h"
#include "re2/re2.h"

namespace rankherd {
namespace {

fs::path RequestFileIn(const fs::path& run, const wire::RunRequest& request) {
  return run / absl::StrFormat(".request-%08x",
                               static_cast<uint32_t>(absl::ComputeCrc32c(request.job_yaml())));
}

std::vector<fs::path> RequestFilesIn(const fs::path& run) {
  std::vector<fs::path> files = FolderEntries(run);
  std::erase_if(files, [](const fs::path& file) {
    return !RE2::FullMatch(file.filename().string(), R"(\.request-[0-9a-f]{8})");
  });
  return files;
}

}  // namespace

bool RecordStartRequest(const fs::path& run, const wire::RunRequest& request) {
  const DeclaredWait wait(DeclaredWait::Limit::kIo, "writing to " + run.string());
  stored::Period period;
  *period.mutable_overrides() = request.overrides();
  const bool is_new = !Exists(RequestFileIn(run, request));
  return ReplaceFile(RequestFileIn(run, request), period.SerializeAsString()).ok() && is_new;
}

void ForgetStartRequest(const fs::path& run, const wire::RunRequest& request) {
  unlink(RequestFileIn(run, request).c_str());
}

void ForgetAllStartRequests(const fs::path& run) {
  for (const fs::path& file : RequestFilesIn(run)) unlink(file.c_str());
}

std::optional<StartRequest> LatestStartRequest(const fs::path& run) {
  const DeclaredWait wait(DeclaredWait::Limit::kIo, "reading " + run.string());
  std::optional<StartRequest> latest;
  for (const fs::path& file : RequestFilesIn(run)) {
    struct stat info = {};
    StartRequest request;
    const absl::StatusOr<std::string> bytes = ReadFile(file, 64 << 20);
    if (stat(file.c_str(), &info) != 0 || !bytes.ok() || !request.period.ParseFromString(*bytes))
      continue;
    request.time = absl::TimeFromTimespec(info.st_mtim);
    if (!latest || request.time > latest->time) latest = std::move(request);
  }
  return latest;
}

}  // namespace rankherd
