#include "tests/cluster/case_journal.h"

#include <fstream>

#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "common/file.h"
#include "tests/support/testing.h"

namespace rankherd {
namespace {

// A line is a test's name while that test is outside a case, and "TEST: CASE" inside one.
constexpr const char* kJournal = "cases";
constexpr std::string_view kCaseSeparator = ": ";

const std::vector<std::string>& TriedEarlier() {
  static const std::vector<std::string> lines = ReadCaseJournal(fs::temp_directory_path());
  return lines;
}

void AddToJournal(const std::string& line) {
  std::ofstream(fs::temp_directory_path() / kJournal, std::ios::app) << line << "\n";
}

std::string NameOf(const testing::TestInfo& test) {
  return absl::StrCat(test.test_suite_name(), ".", test.name());
}

class TestStartRecorder final : public testing::EmptyTestEventListener {
  void OnTestStart(const testing::TestInfo& test) override { AddToJournal(NameOf(test)); }
};

}  // namespace

std::vector<std::string> ReadCaseJournal(const fs::path& folder) {
  return absl::StrSplit(ReadFile(folder / kJournal, 1 << 20).value_or(""), '\n', absl::SkipEmpty());
}

absl::Status RunRemainingTests(const std::string& filter) {
  // The test that crashed is begun again only if it did so in a case, which can then be skipped.
  std::vector<std::string> finished;
  for (const std::string& line : TriedEarlier()) {
    if (line.find(kCaseSeparator) == std::string::npos &&
        !TriedEarlier().back().starts_with(absl::StrCat(line, kCaseSeparator)))
      finished.push_back(line);
  }
  GTEST_FLAG_SET(filter, absl::StrCat(filter, filter.find('-') == std::string::npos ? "-" : ":",
                                      absl::StrJoin(finished, ":")));
  // Once a worker is gone, every call throws. The driver must end there, and not go on to fail the
  // remaining tests.
  GTEST_FLAG_SET(catch_exceptions, false);
  testing::UnitTest& tests = *testing::UnitTest::GetInstance();
  tests.listeners().Append(new TestStartRecorder);
  const bool passed = RUN_ALL_TESTS() == 0 && (tests.test_to_run_count() > 0 || !finished.empty());
  return passed ? absl::OkStatus() : absl::InternalError(kTestsFailed);
}

void RunCase(const std::string& name, absl::FunctionRef<void()> run) {
  const std::string test = NameOf(*testing::UnitTest::GetInstance()->current_test_info());
  const std::string line = absl::StrCat(test, kCaseSeparator, name);
  if (std::ranges::count(TriedEarlier(), line) > 0) return;
  SCOPED_TRACE(name);
  AddToJournal(line);
  run();
  AddToJournal(test);
}

}  // namespace rankherd
