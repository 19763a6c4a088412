#include "common/redactor.h"

#include "common/status.h"
#include "common/text.h"
#include "tests/support/dice.h"
#include "tests/support/testing.h"

namespace rankherd {
namespace {

TEST(Secrets, AreKnownByTheirNamesAndValues) {
  for (const char* name : {"HF_TOKEN", "OPENAI_APIKEY", "PGPASSWORD", "MYSQL_PWD",
                           "AWS_SECRET_ACCESS_KEY", "GHTOKEN", "db_pass"})
    EXPECT_TRUE(IsSecretVariable(name, "value")) << name;
  for (const char* name : {"TOKENIZERS_PARALLELISM", "MAX_TOKENS", "PWD", "MONKEY", "NCCL_DEBUG"})
    EXPECT_FALSE(IsSecretVariable(name, "value")) << name;
  EXPECT_TRUE(IsSecretVariable("DATABASE_URL", "postgres://me:hunter2@db/runs"));
  for (const char* name :
       {"api_key", "apiKey", "x-api-key", "Authorization", "client_secret", "password"})
    EXPECT_TRUE(IsSecretArgument(name, "value")) << name;
  EXPECT_TRUE(IsSecretArgument("judge_token", "a81f0c3e77d2b945"));
  EXPECT_TRUE(IsSecretArgument("api_key_2", "value"));
  for (const char* value :
       {"hf_madeUpMadeUpMadeUpMadeUp", "https://ghp_madeUp0123456789abcd@host/x",
        "https://host/v1?api_key=made-up-0001"})
    EXPECT_TRUE(IsSecretArgument("judge", value)) << value;
  for (const char* value : {"hf_home", "sk-learn-compatible-checker", "CorrectAnswer", "strict"}) {
    for (const char* name : {"answer_key", "all_pass"})
      EXPECT_FALSE(IsSecretArgument(name, value)) << value;
  }
  EXPECT_FALSE(IsSecretArgument("eos_token", "<|begin_of_text|>"));
  EXPECT_FALSE(IsSecretArgument("answer_key", "reward_model.ground_truth"));
}

TEST(Redactor, RemovesAKeyThatIsWholeCutShortOrEscaped) {
  const Redactor redactor({{"KEY", "sk-0123456789abcdefghij\n"},
                           {"PGPASSWORD", "a\"b\\c"},
                           {"URL", "redis://:hunter2@host/0"},
                           {"DEBUG", "true"},
                           {"AWS_SECRET_ACCESS_KEY", "/MadeUp0123456789"},
                           {"PYTHONPATH", "/proc/self:/library"}});
  EXPECT_EQ(redactor.Redact("/MadeUp0123456789"), "[secret AWS_SECRET_ACCESS_KEY]");
  EXPECT_EQ(redactor.Redact("b'Bearer sk-0123456789abcdefghij\\n'"), "b'Bearer [secret KEY]\\n'");
  EXPECT_EQ(redactor.Redact("got sk-0123456789abc…"), "got [secret KEY]…");
  EXPECT_EQ(redactor.Redact(R"("a\"b\\c" hunter2)"), R"("[secret PGPASSWORD]" [secret URL])");
  EXPECT_EQ(redactor.Redact("true /proc/self:/library"), "true /proc/self:/library");
}

TEST(Redactor, LeavesNoPieceOfAKeyInAnyText) {
  for (int seed = 0; seed < 200; ++seed) {
    Dice dice(seed);
    const auto random = [&](int length) {
      std::string text;
      while (std::ssize(text) < length) text += static_cast<char>(dice.Roll('0', '3'));
      return text;
    };
    const std::string key = random(dice.Roll(12, 40));
    std::string text;
    for (int part = 0; part < 5; ++part)
      text += random(dice.Roll(0, 9)) + key.substr(dice.Roll(0, 11));
    v1::Error error = MakeError(v1::Error::REWARD_FAILED, text);
    AddEvidence(error, "traceback", std::vector{text});
    Redactor({{"KEY", key}}).Redact(error);
    for (size_t first = 0; first + 12 <= key.size(); ++first)
      ASSERT_THAT(ToJson(error), testing::Not(HasSubstr(key.substr(first, 12)))) << seed;
  }
}

TEST(Printable, ShowsWhatATerminalWouldObeyAsText) {
  EXPECT_EQ(Printable("é\x1b[2J\u009b\t\r\n"), "é\\x1b[2J\\xc2\\x9b\t\n");
  EXPECT_EQ(Printable("\x9b"
                      "2J"),
            "\uFFFD2J");
  EXPECT_EQ(OneLine("a\nb\tc"), "a\\nb\\tc");
}

}  // namespace
}  // namespace rankherd
