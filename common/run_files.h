// This file names the parts of a run folder that both a job's driver and the controller use.

#pragma once

#include <optional>
#include <string>

#include "absl/strings/str_cat.h"
#include "common/file.h"
#include "re2/re2.h"

namespace rankherd {

// A RunOwner identifies the only driver that may write to a run folder, which fences off all
// others.
struct RunOwner {
  bool operator==(const RunOwner&) const = default;

  std::string job;
  int attempt = 0;
};

inline fs::path OwnerFileIn(const fs::path& run) { return run / "owner"; }

inline std::optional<RunOwner> OwnerOf(const fs::path& run) {
  RunOwner owner;
  const std::string text = ReadFile(OwnerFileIn(run), 4096).value_or("");
  if (!RE2::FullMatch(text, R"((\S+) (\d+)\n)", &owner.job, &owner.attempt)) return std::nullopt;
  return owner;
}

// Returns the folder for files that a job needs only while it runs. The controller removes the
// folder when the job has ended.
inline fs::path JobFolderIn(const fs::path& run, std::string_view job) {
  return run / absl::StrCat(".job-", job);
}

// Returns the path of a file that reserves disk space. If the disk is full, the controller removes
// the file to make room for the job's error.
inline fs::path ReserveFileIn(const fs::path& run, std::string_view job) {
  return JobFolderIn(run, job) / "reserve";
}

// An error that has evidence of this name means that the job no longer owns its run folder.
inline constexpr const char* kLostFolderEvidence = "lost_folder";

}  // namespace rankherd
