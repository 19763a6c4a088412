#include "common/json_file.h"
#include "tests/support/testing.h"
#include "worker/reward/builtin_rewards.h"

namespace rankherd {
namespace {

TEST(Gsm8kReward, ComparesFinalNumbersHoweverTheyAreWritten) {
  const std::vector<std::pair<std::string, std::string>> equal = {
      {"So 48 + 24 = 72.", "48/2 = 24, so 48+24 = 72\n#### 72"},
      {"It costs $1,200.00 in all", "1200"},
      {"#### 5\nCheck: 5 + 1 = 6", "5"},
      {"The change is -3", "#### -3"},
      {"a loss of -$3", "-3"},
      {"9-4", "4"},
      {"1,2,3", "3"},
      {"about .5", "0.5"},
  };
  for (const auto& [response, answer] : equal)
    EXPECT_TRUE(IsGsm8kMatch(response, answer, false)) << response;
  for (const char* response : {"", "seventy-two", "72 or 73", "172", "7.2", "-72", "72 ####"}) {
    EXPECT_FALSE(IsGsm8kMatch(response, "#### 72", false)) << response;
  }
}

TEST(Gsm8kReward, StrictGivesVerlsScores) {
  const nlohmann::json verl = ValueOrThrow(ReadJsonObject(Fixture("gsm8k_strict.json")));
  for (const nlohmann::json& scored : verl["cases"]) {
    const std::string response = scored[0];
    EXPECT_EQ(IsGsm8kMatch(response, verl["answer"].get<std::string>(), true), scored[1] == 1)
        << response;
  }
  EXPECT_TRUE(IsGsm8kMatch("#### -1200", "600 + 600 are lost\n#### -1,200", true));
}

TEST(ExactReward, IgnoresOnlyWhiteSpaceAtTheEnds) {
  EXPECT_TRUE(IsExactMatch(" Paris\n", "Paris"));
  EXPECT_FALSE(IsExactMatch("paris", "Paris"));
}

TEST(RegexReward, ChecksTheAnswerOnlyIfAGroupIsNamedForIt) {
  EXPECT_TRUE(IsRegexMatch("so <a>1</a>", "2", RE2("<a>(.*)</a>")));
  EXPECT_FALSE(IsRegexMatch("so 1", "1", RE2("<a>(.*)</a>")));
  const RE2 named("(so) <a>(?P<answer>.*)</a>");
  EXPECT_TRUE(IsRegexMatch("so <a> 2 </a>", "2", named));
  EXPECT_FALSE(IsRegexMatch("so <a>1</a>", "2", named));
}

}  // namespace
}  // namespace rankherd
