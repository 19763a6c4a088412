// What the C++ tests share. They run from the root of the checkout.
#pragma once

#include <cstdlib>
#include <string>

#include "common/file.h"
#include "common/status.h"
#include "gmock/gmock.h"
#include "runtime/exception.h"
#include "tests/support/dice.h"

#define EXPECT_OK(expression) \
  EXPECT_EQ(::rankherd::internal::StatusOf(expression), absl::OkStatus())
#define ASSERT_OK(expression) \
  ASSERT_EQ(::rankherd::internal::StatusOf(expression), absl::OkStatus())

namespace rankherd {

using ::testing::AllOf;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;

MATCHER_P(FailsWith, text, std::string("fails with: ") + text) {
  const absl::Status status = internal::StatusOf(arg);
  *result_listener << status;
  return !status.ok() && status.message().find(text) != std::string_view::npos;
}

// Where a GPU is known to be, a test that finds none must fail, not be skipped.
inline bool GpuRequired() { return std::getenv("RANKHERD_REQUIRE_GPU") != nullptr; }

inline fs::path Fixture(const std::string& name) { return fs::absolute("tests/fixtures") / name; }

class TemporaryFolder {
 public:
  TemporaryFolder() {
    std::string pattern = fs::temp_directory_path() / "rankherd-test-XXXXXX";
    path_ = fs::canonical(mkdtemp(pattern.data()));
  }
  ~TemporaryFolder() { RemoveTree(path_).IgnoreError(); }

  const fs::path& path() const { return path_; }

  fs::path Write(const std::string& name, std::string_view contents) const {
    ThrowIfError(ReplaceFile(path_ / name, contents));
    return path_ / name;
  }

 private:
  fs::path path_;
};

}  // namespace rankherd
