#include "job/files/data_folder.h"

#include "tests/support/testing.h"

namespace rankherd {
namespace {

using testing::ElementsAre;

absl::StatusOr<std::vector<std::string>> Choose(const std::vector<std::string>& names,
                                                DataSplit split = DataSplit::kTrain) {
  const TemporaryFolder folder;
  for (const std::string& name : names) {
    RH_TRY(MakeFolders((folder.path() / name).parent_path()));
    folder.Write(name, "");
  }
  RH_ASSIGN(std::vector<std::string> files, FilesInDataFolder(folder.path(), split));
  for (std::string& file : files) file = fs::path(file).lexically_relative(folder.path());
  return files;
}

TEST(DataFolder, ShardsAreReadInOrderWithoutTheFilesAroundThem) {
  EXPECT_THAT(ValueOrThrow(Choose({"b.jsonl.gz", "a.JSONL", "README.md", "_SUCCESS", "._a.jsonl",
                                   ".cache/c.jsonl", "dataset_info.json", "contest.jsonl"})),
              ElementsAre("a.JSONL", "b.jsonl.gz", "contest.jsonl"));
}

TEST(DataFolder, HeldOutRowsAreNeverTrainedOn) {
  std::vector<std::string> names = {"data/train-0.parquet", "data/train-1.parquet",
                                    "data/test-0.parquet"};
  EXPECT_THAT(ValueOrThrow(Choose(names)), ElementsAre(names[0], names[1]));
  EXPECT_THAT(ValueOrThrow(Choose(names, DataSplit::kValidation)), ElementsAre(names[2]));
  names.emplace_back("Val/0.parquet");
  EXPECT_THAT(ValueOrThrow(Choose(names, DataSplit::kValidation)), ElementsAre(names[3]));
  EXPECT_THAT(Choose({"sums_test.csv"}), FailsWith("has no train split"));
  EXPECT_THAT(Choose({"train.csv"}, DataSplit::kValidation), FailsWith("no validation or test"));
}

TEST(DataFolder, AFolderThatLeavesTheChoiceOpenIsRefused) {
  EXPECT_THAT(Choose({"main/train.csv", "socratic/train.csv"}), FailsWith("not shards of one"));
  EXPECT_THAT(Choose({"rows.csv", "rows.parquet"}), FailsWith("not shards of one"));
  EXPECT_THAT(Choose({"part-0.csv", "pre-train-extra.csv"}), FailsWith("part-0.csv names none"));
  EXPECT_THAT(Choose({"notes.txt"}), FailsWith("is a folder without"));
}

}  // namespace
}  // namespace rankherd
