#include <gmock/gmock.h>

#include <limits>

#include "training/roles/call_checks.h"

namespace rankherd {
namespace {

TEST(TrainingCalls, ARateOrALossThatMakesNoSenseIsRefused) {
  constexpr double kNotANumber = std::numeric_limits<double>::quiet_NaN();
  constexpr double kUnbounded = std::numeric_limits<double>::infinity();
  for (const double lr : {kNotANumber, kUnbounded, 1e39, -1e-6})
    EXPECT_THAT(CheckRate(lr).message(), testing::HasSubstr("learning rate")) << lr;
  for (const double lr : {0.0, 1e-6, 1.0}) EXPECT_TRUE(CheckRate(lr).ok()) << lr;

  for (const double clip : {1.0, 0.0, kNotANumber})
    EXPECT_THAT(CheckLoss({.dual_clip = clip}).message(), testing::HasSubstr("dual_clip")) << clip;
  for (const double clip : {1.01, kUnbounded}) EXPECT_TRUE(CheckLoss({.dual_clip = clip}).ok());
  EXPECT_THAT(CheckLoss({.kl_coef = kNotANumber}).message(), testing::HasSubstr("kl_coef"));
}

}  // namespace
}  // namespace rankherd
