// Meshes, slices, routes and shares of a batch, each held to a trivial model of it.
#include <map>
#include <numeric>
#include <set>

#include "batch/batch_share.h"
#include "job/checks/layout_check.h"
#include "models/layout/route.h"
#include "tests/support/samples.h"

namespace rankherd {
namespace {

ModelConfig RandomModel(Dice& dice) {
  const int64_t kv_heads = 1 << dice.Roll(0, 2);
  const auto coin = [&] { return dice.Roll(0, 1) == 1; };
  const LayerSpec dense = {
      .mixer = AttentionSpec{.heads = kv_heads * dice.Roll(1, 6),
                             .kv_heads = kv_heads,
                             .head_dim = 2,
                             .qk_norm = static_cast<AttentionSpec::QkNorm>(dice.Roll(0, 2)),
                             .qkv_bias = true,
                             .output_bias = true,
                             .gated = coin(),
                             .fused = coin()},
      .mlp = MlpSpec{.size = dice.Roll(1, 20), .bias = coin(), .fused = coin()}};
  ModelConfig model = {.vocab_size = dice.Roll(1, 30),
                       .hidden_size = dice.Roll(1, 9),
                       .layers = std::vector(dice.Roll(1, 3), dense),
                       .tied_embeddings = coin()};
  if (coin()) {
    model.layers.front().mlp = MoeSpec{.count = dice.Roll(1, 9),
                                       .size = dice.Roll(1, 4),
                                       .shared = {{"mlp.shared", dice.Roll(1, 5), coin()}}};
  }
  if (coin()) model.layers.back().mixer = GatedDeltaSpec{4, 8, 2, 1, 2};
  if (dice.Roll(0, 1) == 1) {
    model.vision = {.layers = 1,
                    .hidden_size = 2,
                    .intermediate_size = 3,
                    .patch = 1,
                    .merge = 2,
                    .frames = 1,
                    .deepstack_layers = {0}};
  }
  return model;
}

Partition RandomPartition(Dice& dice, const ModelConfig& model) {
  Partition partition = {dice.Roll(1, 12), dice.Roll(1, 5), dice.Roll(0, 1) == 1};
  while (!SuitsModel(partition.tp, model)) --partition.tp;
  partition.pp = dice.Roll(1, static_cast<int>(model.layers.size()));
  for (partition.ep = dice.Roll(1, 6); partition.stage_ranks() % partition.ep != 0;) --partition.ep;
  return partition;
}

// An element of the model, and a place in a rank's memory.
using Element = std::tuple<int, int64_t, int64_t>;
using Address = std::pair<int, int64_t>;

std::vector<std::pair<Address, Element>> Enumerate(const std::vector<Slice>& slices) {
  std::vector<std::pair<Address, Element>> all;
  for (const auto& [tensor, box, buffer, offset, stride] : slices) {
    for (int64_t row = 0; row < box.rows; ++row) {
      for (int64_t column = 0; column < box.columns; ++column) {
        all.emplace_back(Address(buffer, offset + row * stride + column),
                         Element(tensor, box.row + row, box.column + column));
      }
    }
  }
  return all;
}

TEST(Sharding, EachElementHasAPlaceOfItsOwnOnAsManyRanksAsItsLayoutSays) {
  for (int seed = 0; seed < 30; ++seed) {
    SCOPED_TRACE(seed);
    Dice dice(seed);
    const ModelConfig model = RandomModel(dice);
    const Partition partition = RandomPartition(dice, model);
    std::map<Element, int> holders;
    for (int rank = 0; rank < partition.ranks(); ++rank) {
      const WeightLayout layout(model, partition, rank);
      std::set<Address> used;
      for (const auto& [address, element] : Enumerate(layout.HeldSlices())) {
        ASSERT_TRUE(address.second >= 0 && address.second < layout.HeldElements(address.first));
        ASSERT_TRUE(used.insert(address).second);
        ++holders[element];
      }
    }
    EXPECT_EQ(holders.size(), CountElements(WeightLayout(model).HeldSlices()));
    const WeightLayout first(model, partition);
    for (const auto& [element, count] : holders) {
      const ShardedTensor& tensor = first.tensors[std::get<0>(element)];
      const size_t block = tensor.slice.buffer;
      const bool on_both_ends =
          model.tied_embeddings && partition.pp > 1 && block == first.embedding_block;
      ASSERT_EQ(count, tensor.copies * (partition.divided ? 1 : first.blocks[block].replicas) *
                           (on_both_ends ? 2 : 1));
    }
  }
}

TEST(Sharding, ARouteBringsEachWantedElementOnceBetweenAnyTwoLayouts) {
  for (int seed = 0; seed < 20; ++seed) {
    SCOPED_TRACE(seed);
    Dice dice(seed);
    const ModelConfig model = RandomModel(dice);
    const ShardMap from(model, RandomPartition(dice, model));
    const ShardMap to(model, RandomPartition(dice, model));
    const auto wanted = [&](int member) {
      return member < from.ranks() ? std::vector<Slice>() : to.Of(member - from.ranks());
    };
    const int members = from.ranks() + to.ranks();
    const int receiver = dice.Roll(from.ranks(), members - 1);
    const Route incoming = PlanRoute(from, wanted, receiver, members);
    std::vector<std::pair<Address, Element>> arrived;
    for (int sender = 0; sender < from.ranks(); ++sender) {
      const auto held = Enumerate(from.Of(sender));
      const std::map<Address, Element> memory(held.begin(), held.end());
      const auto sent = Enumerate(PlanRoute(from, wanted, sender, members).sends[receiver]);
      const auto places = Enumerate(incoming.receives[sender]);
      ASSERT_EQ(sent.size(), places.size());
      for (size_t i = 0; i < sent.size(); ++i)
        arrived.emplace_back(places[i].first, memory.at(sent[i].first));
    }
    std::ranges::sort(arrived);
    EXPECT_TRUE(arrived == Enumerate(wanted(receiver)));
  }
}

TEST(Sharding, ARankThatHoldsWhatItWantsTakesItFromItself) {
  Dice dice(0);
  const ModelConfig model = RandomModel(dice);
  const ShardMap whole(model, {.replicas = 3});
  const ShardMap shards(model, {.replicas = 3, .divided = true});
  const Route route = PlanRoute(whole, [&](int rank) { return shards.Of(rank); }, 1, 3);
  EXPECT_THAT(route.receives, ElementsAre(IsEmpty(), testing::Not(IsEmpty()), IsEmpty()));
}

TEST(Sharding, GroupsAreNamedForTheirRoleAndAxis) {
  const auto groups = [](const Mesh& mesh, Use use) {
    std::map<std::string, std::vector<int>> by_name;
    for (const auto& [name, ranks] : GroupsOf(mesh, use, "r")) by_name[name] = ranks;
    return by_name;
  };
  const auto full = groups({.dp = 2, .cp = 2, .tp = 2}, Use::kTraining);
  EXPECT_EQ(full.size(), 4 + 4 + 2 + 1);
  EXPECT_THAT(full.at("r.tp.3"), ElementsAre(6, 7));
  EXPECT_THAT(full.at("r.cp.3"), ElementsAre(5, 7));
  EXPECT_THAT(full.at("r.dp.1"), ElementsAre(1, 3, 5, 7));
  const auto staged = groups({.dp = 4, .pp = 2, .ep = 2}, Use::kTraining);
  EXPECT_THAT(staged.at("r.dp.1"), ElementsAre(4, 5, 6, 7));
  EXPECT_THAT(staged.at("r.ep.3"), ElementsAre(6, 7));
  EXPECT_THAT(staged.at("r.edp.3"), ElementsAre(5, 7));
  EXPECT_THAT(staged.at("r.pp.1"), ElementsAre(1, 5));
  EXPECT_THAT(groups({.dp = 3}, Use::kTraining), ElementsAre(testing::Key("r.dp")));
  EXPECT_THAT(groups({.dp = 3, .zero = 2}, Use::kForward), IsEmpty());
}

// Each token is its own index, plus 1 so that padding differs.
wire::MicroBatch NumberedBatch(Dice& dice, int longest) {
  Samples samples;
  for (int group = dice.Roll(1, 3); group > 0; --group)
    samples.AddGroup(dice, dice.Roll(1, longest), {dice.Roll(1, longest), dice.Roll(1, longest)});
  wire::MicroBatch batch = samples.Request(1 << 30).micro_batches(0);
  std::iota(batch.mutable_tokens()->begin(), batch.mutable_tokens()->end(), 1);
  return batch;
}

// By token, the tokens that it attends to.
std::map<int, std::multiset<int>> Sights(const std::vector<BatchShare>& shares) {
  std::vector<int> gathered;
  for (const BatchShare& share : shares)
    gathered.insert(gathered.end(), share.batch.tokens().begin(), share.batch.tokens().end());
  std::map<int, std::multiset<int>> sights;
  for (const BatchShare& share : shares) {
    const wire::MicroBatch& batch = share.batch;
    auto start = batch.tokens().begin();
    for (const int length : batch.segment_lengths()) {
      for (int i = 0; i < length; ++i) sights[start[i]].insert(start, start + i + 1);
      start += length;
    }
    for (const AttentionPass& pass : share.passes) {
      for (size_t i = 0; i + 1 < pass.query_bounds.size(); ++i) {
        for (int query = pass.query_bounds[i]; query < pass.query_bounds[i + 1]; ++query) {
          for (int key = pass.key_bounds[i]; key < pass.key_bounds[i + 1]; ++key)
            sights[batch.tokens(static_cast<int>(pass.queries[query]))].insert(
                gathered[pass.keys[key]]);
        }
      }
    }
  }
  sights.erase(0);
  return sights;
}

std::vector<BatchShare> SharesOf(const wire::MicroBatch& batch, const Mesh& mesh) {
  std::vector<BatchShare> shares(mesh.cp);
  for (int index = 0; index < mesh.cp; ++index)
    shares[index] = ShareOfBatch(batch, mesh, index * mesh.tp);
  return shares;
}

TEST(Sharding, ContextRanksTogetherSeeWhatOneRankSeesAndHaveEachTargetOnce) {
  for (int seed = 0; seed < 100; ++seed) {
    SCOPED_TRACE(seed);
    Dice dice(seed);
    const wire::MicroBatch batch = NumberedBatch(dice, 12);
    const Mesh mesh = {.cp = dice.Roll(2, 7), .tp = dice.Roll(1, 4), .sp = true};
    const std::vector<BatchShare> shares = SharesOf(batch, mesh);
    EXPECT_EQ(Sights(shares), Sights(SharesOf(batch, {})));

    std::multiset<int> all_targets;
    for (const BatchShare& share : shares) {
      const wire::MicroBatch& own = share.batch;
      const auto& targets = share.targets;
      ASSERT_OK(CheckMicroBatch(own, 1000));
      EXPECT_EQ(own.tokens_size(), shares[0].batch.tokens_size());
      EXPECT_EQ(own.tokens_size() % mesh.tp, 0);
      for (int i = 0; i < std::ssize(targets); ++i)
        EXPECT_EQ(own.tokens(own.target_positions(i)), batch.target_positions(targets[i]) + 1);
      all_targets.insert(targets.begin(), targets.end());
    }
    EXPECT_EQ(all_targets.size(), batch.target_tokens_size());
    EXPECT_EQ(std::set(all_targets.begin(), all_targets.end()).size(), all_targets.size());
  }
}

TEST(Sharding, ContextRanksHaveNearlyTheSameCausalWork) {
  Dice dice(1);
  const std::vector<BatchShare> shares = SharesOf(NumberedBatch(dice, 2000), {.cp = 4});
  std::vector<double> work;
  work.reserve(shares.size());
  // A token sees as many as its position says.
  for (const BatchShare& share : shares)
    work.push_back(
        std::reduce(share.batch.positions().begin(), share.batch.positions().end(), 0.0));
  EXPECT_LT(std::ranges::max(work) / std::ranges::min(work), 1.01);
}

}  // namespace
}  // namespace rankherd
