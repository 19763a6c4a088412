// A crash ends a whole job, and so every test that its driver has yet to run. The driver therefore
// records its progress in a journal, from which the next job goes on after the case that crashed.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"

namespace rankherd {

// Returns the journal of the jobs whose TMPDIR is `folder`. Its last line names what ran last.
std::vector<std::string> ReadCaseJournal(const std::filesystem::path& folder);

// Runs the tests that match the gtest `filter`, except what the journal shows to have been tried.
// Returns INTERNAL with the message kTestsFailed if all of them ran and some failed.
absl::Status RunRemainingTests(const std::string& filter);
inline constexpr std::string_view kTestsFailed = "tests failed";

// Runs one case of the current test, such as one layout, unless an earlier job has tried it.
void RunCase(const std::string& name, absl::FunctionRef<void()> run);

}  // namespace rankherd
