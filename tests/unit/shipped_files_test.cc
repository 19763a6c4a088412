#include "job/files/shipped_files.h"

#include "cli/submission.h"
#include "job/files/data_files.h"
#include "job/files/python_code.h"
#include "tests/support/testing.h"
#include "training/data/pinned_files.h"

namespace rankherd {
namespace {

class ShippedFiles : public testing::Test {
 protected:
  ShippedFiles() {
    ThrowIfError(MakeFolders(laptop_.path() / "checks/deep"));
    const fs::path reward = laptop_.Write(
        "reward.py",
        "\xEF\xBB\xBFimport re, units\r\ndef f():\n  from checks.deep import a  # not private\n");
    laptop_.Write("units.py",
                  "try: import tables as t\nexcept ImportError: pass\nimport units, datasets\nfrom "
                  "private we take none");
    laptop_.Write("tables.py", "from package import *");
    for (const char* folder : {"datasets", "package"})
      ThrowIfError(MakeFolders(laptop_.path() / folder));
    for (const char* file : {"datasets/fetch.py", "package/__init__.py", "package/part.py"})
      laptop_.Write(file, "");
    laptop_.Write("private.py", "");
    laptop_.Write("checks/deep/a.py", "");
    laptop_.Write("checks/notes.txt", "");
    run_.mutable_job()->add_reward()->set_python(reward.string() + ":f");
    run_.mutable_job()->mutable_data()->set_train(laptop_.Write("rows.jsonl", "{}").string());
  }

  std::set<std::string> Packed() const {
    std::set<std::string> names;
    for (const auto& [path, contents] : run_.files())
      names.insert(fs::relative(path, laptop_.path()));
    return names;
  }

  PinnedFiles Pin() const { return ValueOrThrow(PinnedFiles::Pin(run_, job_folder_.path(), "")); }

  const TemporaryFolder laptop_;
  const TemporaryFolder job_folder_;
  const TemporaryFolder scratch_;
  wire::RunRequest run_;
};

TEST_F(ShippedFiles, ADriverLocatesWhatWasSentAsTheJobFileSpellsIt) {
  fs::create_directory_symlink("checks", laptop_.path() / "link");
  const fs::path path =
      laptop_.Write("job.yaml", "driver: mine\nfiles: [link/notes.txt, ./package/]");
  const JobFile job = ValueOrThrow(LoadJobFile(path, {}));
  run_ = ValueOrThrow(RunRequestOf({.job = job, .folder = {}},
                                   {.file = path, .overrides = {}, .out = {}, .drills = {}}));
  ASSERT_OK(PackFiles(run_));
  for (const char* file : {"checks/notes.txt", "package/part.py"}) laptop_.Write(file, "edited");
  const PinnedFiles pinned = Pin();
  const auto read = [&](const char* written) {
    return ValueOrThrow(ReadFile(pinned.Locate(run_, written), 100));
  };
  EXPECT_EQ(read("link/notes.txt"), "");
  EXPECT_EQ(read("package/part.py"), "");
  EXPECT_EQ(read("rows.jsonl"), "{}");
}

TEST_F(ShippedFiles, ARewardTakesAlongWhatItImportsAndNothingElse) {
  EXPECT_THAT(ValueOrThrow(PackFiles(run_)), IsEmpty());
  EXPECT_THAT(Packed(), ElementsAre("checks/deep/a.py", "package/__init__.py", "package/part.py",
                                    "reward.py", "rows.jsonl", "tables.py", "units.py"));
}

TEST_F(ShippedFiles, ARewardKeepsItsPathWhereTheNodeHasItsFile) {
  ASSERT_OK(PackFiles(run_));
  laptop_.Write("tables.py", "edited since");
  EXPECT_EQ(ValueOrThrow(Pin().Resolve(run_.job(), scratch_.path())).DebugString(),
            run_.job().DebugString());
  EXPECT_THAT(FolderEntries(scratch_.path()), IsEmpty());

  fs::remove(laptop_.path() / "reward.py");
  // The first stands for a driver that was killed, and has left its files.
  ASSERT_OK(Pin().Resolve(run_.job(), scratch_.path()));
  const v1::JobSpec job = ValueOrThrow(Pin().Resolve(run_.job(), scratch_.path()));
  EXPECT_EQ(job.data().train(), run_.job().data().train());
  EXPECT_EQ(job.reward(0).python(),
            (scratch_.path() / ".job-files").string() + run_.job().reward(0).python());
  const fs::path copies = fs::path(CodeFiles(job).begin()->second).parent_path();
  EXPECT_EQ(ValueOrThrow(ReadFile(copies / "tables.py", 100)), "from package import *");
  EXPECT_TRUE(Exists(copies / "private.py"));
}

TEST_F(ShippedFiles, AChatTemplateGoesAlong) {
  const fs::path file = laptop_.Write("mine.jinja", "{{ messages }}");
  run_.mutable_job()->mutable_data()->set_chat_template(file.string());
  ASSERT_OK(PackFiles(run_));
  fs::remove(file);
  EXPECT_EQ(ValueOrThrow(ReadFile(PinnedPath(Pin().copies(), file), 100)), "{{ messages }}");
}

TEST_F(ShippedFiles, AFileThatHoldsASecretIsNotSent) {
  run_.mutable_job()->add_files(
      laptop_.Write("job.yaml", "env: {MY_KEY: correct-horse-battery}").string());
  EXPECT_THAT(PackFiles(run_, {{"MY_KEY", "correct-horse-battery"}}),
              FailsWith("job.yaml holds the secret MY_KEY"));
}

TEST_F(ShippedFiles, DataOverTheLimitStaysBehindAndANamedFileOverItIsAnError) {
  fs::resize_file(run_.job().data().train(), kMaxShippedBytes);
  EXPECT_THAT(ValueOrThrow(PackFiles(run_)),
              ElementsAre(HasSubstr("rows.jsonl is not sent along")));
  EXPECT_FALSE(Packed().contains("rows.jsonl"));
  run_.mutable_job()->add_files(laptop_.path().string());
  EXPECT_THAT(PackFiles(run_), FailsWith("at most 16 MiB"));
}

TEST_F(ShippedFiles, AFolderThatLinksToItselfIsRefused) {
  for (const char* name : {"checks/again", "checks/once-more"})
    fs::create_directory_symlink(laptop_.path() / "checks", laptop_.path() / name);
  run_.mutable_job()->add_files((laptop_.path() / "checks").string());
  EXPECT_THAT(PackFiles(run_), FailsWith("cannot be sent"));
}

}  // namespace
}  // namespace rankherd
