// The parts of a run folder that both a job's driver and the controller use.

#pragma once

#include <optional>
#include <string>

#include "absl/strings/str_cat.h"
#include "common/file.h"
#include "re2/re2.h"

namespace rankherd {

// The one driver that may write to a run folder.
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

// It holds what a job needs only while it runs, and the controller removes it afterwards.
inline fs::path JobFolderIn(const fs::path& run, std::string_view job) {
  return run / absl::StrCat(".job-", job);
}

// This file is removed to make room for the job's error on a full disk.
inline fs::path ReserveFileIn(const fs::path& run, std::string_view job) {
  return JobFolderIn(run, job) / "reserve";
}

// An error with this evidence says that the job no longer has its run folder.
inline constexpr const char* kLostFolderEvidence = "lost_folder";

}  // namespace rankherd
