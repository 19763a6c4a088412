#include "plan/batch_images.h"

#include "tests/support/samples.h"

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

TEST(BatchImages, EachImagesPixelsGoToOneRankOfTheFirstStage) {
  const Images all = Samples::OfFixture("qwen3_vl").Request().micro_batches(0).images();
  std::vector<std::vector<int>> kept(4);
  for (int rank = 0; rank < 4; ++rank) {
    Images images = all;
    DropForeignPixels(images, {.tp = 2, .pp = 2}, rank);
    for (const wire::Image& image : images) {
      if (!image.pixels().empty()) kept[rank].push_back(TokensOf(image));
    }
  }
  EXPECT_THAT(kept, ElementsAre(ElementsAre(28), ElementsAre(15, 2), IsEmpty(), IsEmpty()));
}

}  // namespace
}  // namespace rankherd
