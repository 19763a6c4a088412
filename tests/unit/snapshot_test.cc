// The agents' snapshot buffers, the choice of a snapshot, and its resharding.
#include "storage/snapshot.h"

#include <fcntl.h>

#include "agent/snapshot_store.h"
#include "common/os/memory_limit.h"
#include "tests/support/dice.h"
#include "tests/support/testing.h"
#include "training/recovery/kept_samples.h"
#include "training/recovery/progress_keeper.h"
#include "training/recovery/snapshot_catalog.h"

namespace rankherd {
namespace {

class SnapshotBuffers : public testing::Test {
 protected:
  SnapshotBuffers() { store_.Admit("job"); }

  absl::StatusOr<wire::ShardBuffer> Begin(int64_t snapshot, int64_t complete, int64_t bytes = 8) {
    wire::BeginShard request;
    request.set_job("job");
    request.set_snapshot(snapshot);
    request.add_kept(complete);
    request.set_bytes(bytes);
    return store_.Begin(request);
  }

  wire::ShardBuffer Store(int64_t snapshot, int64_t complete, int64_t bytes = 8) {
    wire::SealedShard shard;
    *shard.mutable_buffer() = ValueOrThrow(Begin(snapshot, complete, bytes));
    ThrowIfError(store_.Write(Range(shard.buffer(), 0, absl::StrCat(snapshot % 10))));
    ThrowIfError(store_.Seal(shard));
    return shard.buffer();
  }

  static wire::ShardBytes Range(const wire::ShardBuffer& buffer, int64_t offset,
                                const std::string& data = "?") {
    wire::ShardBytes range;
    *range.mutable_buffer() = buffer;
    range.set_offset(offset);
    range.set_size(std::ssize(data));
    range.set_data(data);
    return range;
  }

  void Keep(int64_t snapshot, int attempt) {
    wire::KeepSnapshots request;
    request.set_job("job");
    if (snapshot != 0) request.add_kept(snapshot);
    request.set_next(FirstSnapshotOf(attempt));
    store_.Keep(request);
  }

  SnapshotStore store_;
};

TEST_F(SnapshotBuffers, TwoGenerationsTakeTurnsUnlessACheckpointIsBeingWrittenFromOne) {
  const wire::ShardBuffer first = Store(1, 0);
  const wire::ShardBuffer second = Store(2, 1);
  EXPECT_EQ(Store(3, 2).inode(), first.inode());
  EXPECT_FALSE(store_.Read(Range(first, 0)).ok());
  EXPECT_EQ(store_.List("job").held_bytes(), 16);

  {
    const File held = ValueOrThrow(OpenBuffer(second, O_RDONLY));
    EXPECT_NE(Store(4, 3).inode(), second.inode());
    EXPECT_EQ(ValueOrThrow(held.ReadAt(0, 1)), "2");
  }
  for (int snapshot = 5; snapshot < 9; ++snapshot) Store(snapshot, snapshot - 1);
  EXPECT_EQ(store_.List("job").held_bytes(), 16);
}

TEST_F(SnapshotBuffers, TheWorkersOfAnEarlierDriverAreFencedOff) {
  const wire::ShardBuffer complete = Store(1, 0);
  const wire::ShardBuffer unfinished = ValueOrThrow(Begin(2, 1));
  Keep(1, /*attempt=*/1);
  EXPECT_FALSE(store_.Write(Range(unfinished, 0)).ok());
  EXPECT_FALSE(store_.Write(Range(complete, 0)).ok());
  EXPECT_FALSE(Begin(3, 2).ok());
  Keep(0, /*attempt=*/0);
  EXPECT_EQ(ValueOrThrow(store_.Read(Range(complete, 0))).data(), "1");
  EXPECT_TRUE(absl::IsOutOfRange(store_.Read(Range(complete, 8)).status()));
  EXPECT_TRUE(absl::IsOutOfRange(store_.Read(Range(complete, -1)).status()));
}

TEST_F(SnapshotBuffers, NothingStaysOfAnEarlierLayoutOrOfAJobThatIsForgotten) {
  Store(1, 0);
  Store(2, 1);
  Keep(2, /*attempt=*/1);
  Store(FirstSnapshotOf(1), 2, 100);
  EXPECT_EQ(store_.List("job").held_bytes(), 108);
  Store(FirstSnapshotOf(1) + 1, FirstSnapshotOf(1), 100);
  EXPECT_EQ(store_.List("job").held_bytes(), 200);
  store_.Forget("job");
  EXPECT_FALSE(Begin(FirstSnapshotOf(1) + 2, 0).ok());
  EXPECT_EQ(store_.List("job").held_bytes(), 0);
}

TEST(SnapshotCatalog, ASnapshotCountsOnlyWithEveryShardOfEveryRole) {
  SnapshotCatalog catalog;
  catalog.lists.resize(2);
  for (const char* node : {"n0", "n1"}) catalog.where.add_agents()->set_node(node);
  const auto add = [&](int agent, int snapshot, const std::string& role, int rank) {
    wire::ShardLabel label;
    label.mutable_mesh()->set_role(role);
    *label.mutable_mesh()->mutable_parallel() = Mesh{.dp = role == "policy" ? 2 : 1}.ToMessage();
    label.set_rank(rank);
    wire::FinishedStep step;
    step.mutable_state()->set_step(snapshot);
    (*step.mutable_state()->mutable_roles())["critic"];
    wire::SealedShard& shard = *catalog.lists[agent].add_shards();
    shard.mutable_buffer()->set_snapshot(snapshot);
    shard.set_label(label.SerializeAsString());
    shard.set_step(step.SerializeAsString());
  };
  const auto newest = [&] { return catalog.NewestComplete().value_or(Snapshot()); };
  for (const int snapshot : {1, 2}) {
    add(0, snapshot, "policy", 0);
    add(1, snapshot, "policy", 0);
    add(1, snapshot, "critic", 0);
    EXPECT_EQ(newest().number, snapshot - 1);
    add(0, snapshot, "policy", 1);
  }
  add(0, 3, "policy", 0);
  add(0, 3, "policy", 1);
  EXPECT_EQ(newest().step.state().step(), 2);
  EXPECT_EQ(newest().roles.at("policy")[0].copies_size(), 2);
  EXPECT_FALSE(catalog.NewestComplete(2));
  add(1, 1, "policy", 1);
  add(0, 1, "critic", 0);
  EXPECT_EQ(catalog.NewestComplete(2).value_or(Snapshot()).number, 1);
}

// Maps each tensor's name and element to the position of that element in the rank's shard of a
// block.
std::map<std::pair<int, int64_t>, int64_t> PlacesIn(const WeightLayout& layout, size_t block) {
  std::map<std::pair<int, int64_t>, int64_t> places;
  for (const Slice& slice : layout.HeldSlices()) {
    if (std::cmp_not_equal(slice.buffer, block)) continue;
    const int64_t width = layout.tensors[slice.tensor].whole().columns;
    for (int64_t row = 0; row < slice.box.rows; ++row) {
      for (const int64_t column : {int64_t{0}, slice.box.columns - 1}) {
        places[{slice.tensor, (slice.box.row + row) * width + slice.box.column + column}] =
            slice.offset + row * slice.stride + column;
      }
    }
  }
  return places;
}

TEST(SnapshotShards, AnyOtherDpFindsEachElementInTheShardThatOverlapsIt) {
  const ModelConfig config = ValueOrThrow(ReadModelConfig(Fixture("qwen3_moe")));
  Dice dice(7);
  for (int trial = 0; trial < 12; ++trial) {
    Mesh now = {.tp = dice.Roll(1, 2), .pp = dice.Roll(1, 2), .ep = dice.Roll(1, 2)};
    Mesh then = now;
    now.dp = now.least_dp() * dice.Roll(1, 5);
    then.dp = then.least_dp() * dice.Roll(1, 5);
    const int rank = dice.Roll(0, now.ranks() - 1);
    SCOPED_TRACE(absl::StrCat(Describe(then), " to rank ", rank, " of ", Describe(now)));
    const WeightLayout wanted = ShardLayout(config, Partition::OfOptimizer(now), rank).weights();
    const auto stored = [&](int source) {
      return ShardLayout(config, Partition::OfOptimizer(then), source).weights();
    };
    for (size_t block = 0; block < wanted.blocks.size(); ++block) {
      if (!wanted.Holds(block)) continue;
      const auto places = PlacesIn(wanted, block);
      int64_t covered = 0;
      for (const auto [source, shift] : OverlapsOf(wanted, rank, stored(0), block)) {
        const WeightLayout from = stored(source);
        ASSERT_TRUE(from.Holds(block));
        covered += std::min(from.HeldElements(block) + shift, wanted.HeldElements(block)) -
                   std::max<int64_t>(shift, 0);
        for (const auto& [element, place] : PlacesIn(from, block)) {
          const bool lands = place + shift >= 0 && place + shift < wanted.HeldElements(block);
          if (places.contains(element)) {
            EXPECT_TRUE(lands && places.at(element) == place + shift);
          }
        }
      }
      for (const auto& [element, place] : places) EXPECT_LT(place, covered);
    }
  }
}

TEST(KeptSamples, ALaterDriverGetsTheWholeRecordsOfItsNextStepOnce) {
  const TemporaryFolder job;
  const fs::path last = job.path() / "samples/5.0";
  {
    const KeptSamples first(job.path(), /*attempt=*/0, /*next_step=*/1, /*version=*/99,
                            /*staleness=*/0);
    for (const auto& [step, key] : {std::pair(3, "old"), {4, "a"}, {4, "b"}, {5, "later"}}) {
      wire::KeptResult result;
      result.set_key(key);
      first.Keep(step, result);
    }
    while (ReadFile(last, 100).value_or("").empty()) absl::SleepFor(absl::Milliseconds(1));
  }
  const fs::path torn = job.path() / "samples/4.0";
  fs::resize_file(torn, fs::file_size(torn) - 1);
  KeptSamples second(job.path(), /*attempt=*/1, /*next_step=*/4, /*version=*/99, /*staleness=*/0);
  EXPECT_TRUE(second.Take("a"));
  for (const char* key : {"a", "b", "old", "later"}) EXPECT_FALSE(second.Take(key)) << key;
  EXPECT_FALSE(Exists(last));
}

// A sample's token is its position, and the version of the weights changes every ten tokens.
wire::Completion TokensOfSample(int sample, int first, int end) {
  wire::Completion tokens;
  tokens.set_sample(sample);
  for (int position = first; position < end; ++position) {
    tokens.add_tokens(position);
    tokens.add_logprobs(static_cast<float>(-position - sample));
  }
  for (int version = first / 10; version * 10 < end; ++version) {
    wire::Completion::VersionSpan& span = *tokens.add_versions();
    span.set_version(version);
    span.set_tokens(std::min(end, version * 10 + 10) - std::max(first, version * 10));
  }
  return tokens;
}

// Files are written in order, so all that was kept is stored once a later step's file exists.
void AwaitWrites(const KeptSamples& kept, const fs::path& job, int attempt) {
  kept.Keep(9, {});
  while (!Exists(job / absl::StrCat("samples/9.", attempt))) absl::SleepFor(absl::Milliseconds(1));
}

TEST(ProgressKeeper, EachDriverGetsTheSamplesAsTheyWereAtTheLastFlush) {
  for (int seed = 0; seed < 20; ++seed) {
    Dice dice(seed);
    const TemporaryFolder job;
    std::map<int, std::pair<int, bool>> flushed;
    for (int attempt = 0; attempt < 4; ++attempt) {
      KeptSamples kept(job.path(), attempt, /*next_step=*/1, /*version=*/99, /*staleness=*/0);
      const BegunSamples begun = kept.TakeBegun("key");
      ASSERT_EQ(begun.size(), flushed.size()) << seed;
      for (const auto& [sample, state] : flushed) {
        EXPECT_EQ(begun.at(sample).completion.SerializeAsString(),
                  TokensOfSample(sample, 0, state.first).SerializeAsString());
        EXPECT_EQ(begun.at(sample).has_ended, state.second);
      }
      absl::Time now = absl::UnixEpoch();
      ProgressKeeper keeper(kept, /*step=*/1, "key", begun, now);
      auto reached = flushed;
      for (int turn = 0; turn < 12; ++turn) {
        const int sample = dice.Roll(0, 4);
        auto& [length, has_ended] = reached[sample];
        if (has_ended) continue;
        const int first = std::exchange(length, length + dice.Roll(1, 8));
        has_ended = dice.Roll(1, 8) == 1;
        const bool is_due = dice.Roll(1, 3) == 1;
        now += is_due ? ProgressKeeper::kPeriod : absl::ZeroDuration();
        keeper.Add(TokensOfSample(sample, has_ended ? 0 : first, length), has_ended, now);
        if (is_due) flushed = reached;
      }
      AwaitWrites(kept, job.path(), attempt);
    }
  }
}

TEST(ProgressKeeper, EqualRequestsDoNotMix) {
  const TemporaryFolder job;
  KeptSamples first(job.path(), /*attempt=*/0, /*next_step=*/1, /*version=*/0, /*staleness=*/0);
  ProgressKeeper earlier(first, 1, "key", {}, absl::UnixEpoch());
  ProgressKeeper later(first, 1, "key", {}, absl::UnixEpoch());
  earlier.Add(TokensOfSample(0, 0, 3), false, absl::FromUnixSeconds(1));
  later.Add(TokensOfSample(0, 0, 3), false, absl::FromUnixSeconds(1));
  earlier.Add(TokensOfSample(0, 3, 6), false, absl::FromUnixSeconds(2));
  AwaitWrites(first, job.path(), 0);
  KeptSamples second(job.path(), /*attempt=*/1, /*next_step=*/1, /*version=*/0, /*staleness=*/0);
  EXPECT_EQ(second.TakeBegun("key").at(0).completion.tokens_size(), 3);
  AwaitWrites(second, job.path(), 1);
}

TEST(KeptSamples, TokensOfLostWeightsStayLostWhenTheirVersionIsReachedAgain) {
  const TemporaryFolder job;
  KeptSamples first(job.path(), /*attempt=*/0, /*next_step=*/1, /*version=*/0, /*staleness=*/1);
  ProgressKeeper keeper(first, 1, "begun", {}, absl::UnixEpoch());
  keeper.Add(TokensOfSample(0, 0, 10), false, absl::FromUnixSeconds(1));
  keeper.Add(TokensOfSample(0, 10, 15), false, absl::FromUnixSeconds(2));
  for (const auto& [key, tokens] : {std::pair("sound", 10), {"lost", 15}}) {
    wire::KeptResult whole;
    whole.set_key(key);
    *whole.add_completions() = TokensOfSample(0, 0, tokens);
    first.Keep(1, whole);
  }
  AwaitWrites(first, job.path(), 0);
  for (const int attempt : {1, 2}) {
    KeptSamples kept(job.path(), attempt, /*next_step=*/attempt, /*version=*/attempt - 1,
                     /*staleness=*/1);
    EXPECT_EQ(kept.TakeBegun("begun").at(0).completion.tokens_size(), 10);
    EXPECT_TRUE(kept.Take("sound"));
    EXPECT_FALSE(kept.Take("lost"));
    AwaitWrites(kept, job.path(), attempt);
  }
}

// The first driver keeps a result of version 1 for `step`, and is then lost with those weights.
void KeepALostResult(const fs::path& job, int step) {
  const KeptSamples first(job, /*attempt=*/0, /*next_step=*/step, /*version=*/0, /*staleness=*/1);
  wire::KeptResult lost;
  lost.set_key("lost");
  *lost.add_completions() = TokensOfSample(0, 0, 15);
  first.Keep(step, lost);
  AwaitWrites(first, job, 0);
}

TEST(KeptSamples, TokensOfLostWeightsStayLostAfterAWriteHasFailed) {
  const TemporaryFolder job;
  KeepALostResult(job.path(), /*step=*/1);
  fs::create_directory(job.path() / "samples/1.1");
  const KeptSamples second(job.path(), /*attempt=*/1, /*next_step=*/1, /*version=*/0,
                           /*staleness=*/1);
  KeptSamples third(job.path(), /*attempt=*/2, /*next_step=*/2, /*version=*/1, /*staleness=*/1);
  EXPECT_FALSE(third.Take("lost"));
}

TEST(KeptSamples, TokensOfLostWeightsStayLostIfTheirDriverWritesLate) {
  const TemporaryFolder job;
  const KeptSamples second(job.path(), /*attempt=*/1, /*next_step=*/1, /*version=*/0,
                           /*staleness=*/1);
  KeepALostResult(job.path(), /*step=*/2);
  second.Keep(2, {});
  AwaitWrites(second, job.path(), 1);
  KeptSamples third(job.path(), /*attempt=*/2, /*next_step=*/3, /*version=*/2, /*staleness=*/1);
  EXPECT_FALSE(third.Take("lost"));
}

TEST(HostMemory, ACgroupLeavesItsLimitLessWhatCannotBeReclaimed) {
  const TemporaryFolder root;
  const fs::path& at = root.path();
  ThrowIfError(MakeFolders(at / "job"));
  ThrowIfError(ReplaceFile(at / "cgroup", "0::/job\n"));
  ThrowIfError(ReplaceFile(at / "meminfo", "MemFree:  1 kB\nMemAvailable:     9 kB\n"));
  EXPECT_EQ(HostMemoryAvailable(at / "cgroup", at, at / "meminfo"), 9 * 1024);
  ThrowIfError(ReplaceFile(at / "job/memory.max", "5000\n"));
  ThrowIfError(ReplaceFile(at / "job/memory.stat", "anon 1000\nfile 3000\nshmem 200\n"));
  EXPECT_EQ(HostMemoryAvailable(at / "cgroup", at, at / "meminfo"), 3800);
}

}  // namespace
}  // namespace rankherd
