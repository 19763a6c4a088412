#include "batch/batch_images.h"

#include <set>

#include "tests/support/samples.h"
#include "training/roles/mesh_calls.h"

namespace rankherd {
namespace {

TEST(BatchImages, PositionsAreThoseOfTransformersAndResponsesGoOnFromThem) {
  const nlohmann::json groups = ValueOrThrow(ReadJsonObject(Fixture("pictures.json")))["groups"];
  const wire::MicroBatch batch = Samples::OfFixture("qwen3_vl").Request().micro_batches(0);
  ASSERT_EQ(batch.coordinates(), 3);
  int group = -1;
  int start = 0;
  for (int segment = 0; segment < batch.segment_lengths_size(); ++segment) {
    const bool is_prompt = batch.segment_parents(segment) < 0;
    if (is_prompt) ++group;
    for (int axis = 0; axis < 3; ++axis) {
      const std::vector<int32_t> expected = groups[group]["positions"][axis];
      const auto found =
          std::span<const int32_t>(batch.positions())
              .subspan(axis * batch.tokens_size() + start, batch.segment_lengths(segment));
      if (is_prompt) {
        EXPECT_EQ(std::vector(found.begin(), found.end()), expected);
      } else {
        EXPECT_EQ(found.front(), expected.back() + 1);
      }
    }
    start += batch.segment_lengths(segment);
  }
  EXPECT_EQ(group, 2);
}

// By rank, the counts of tokens whose pixels it is sent.
std::vector<std::multiset<size_t>> PixelsSent(const Mesh& mesh, int64_t token_budget) {
  const Samples samples = Samples::OfFixture("qwen3_vl");
  std::vector<std::multiset<size_t>> sent;
  for (const auto& request :
       PlannedBatch(samples.sequences(), mesh, token_budget).Requests(wire::LogProbsRequest())) {
    sent.emplace_back();
    for (const auto& [number, pixels] : request->pixels())
      sent.back().insert(pixels.size() / (size_t{3} * 8 * 8));
  }
  return sent;
}

TEST(BatchImages, EachImagesPixelsGoToOneRank) {
  EXPECT_THAT(PixelsSent({.tp = 3}, 4096),
              ElementsAre(ElementsAre(28), ElementsAre(15), ElementsAre(2)));
}

TEST(BatchImages, TheyGoOnceHoweverManyMicroBatchesHaveThemAndOnlyToTheFirstStage) {
  EXPECT_THAT(PixelsSent({.pp = 2}, 1), ElementsAre(ElementsAre(2, 15, 28), IsEmpty()));
}

}  // namespace
}  // namespace rankherd
