// The checksums that guard a rank's weights.
#include "common/status.h"
#include "storage/snapshot.h"
#include "tests/model/fixtures.h"
#include "tests/support/dice.h"
#include "worker/memory/weight_checksums.h"

namespace rankherd {
namespace {

TEST(WeightChecksums, AnyFlippedBitIsFoundInItsTensorUnderAnyLayout) {
  const ModelConfig config = ValueOrThrow(ReadModelConfig(Fixture("qwen3_moe")));
  Dice dice(3);
  for (int trial = 0; trial < 60; ++trial) {
    const Mesh mesh = {.dp = dice.Roll(1, 3),
                       .tp = dice.Roll(1, 2),
                       .zero = 3 * (trial % 2),
                       .pp = dice.Roll(1, 2)};
    const bool bf16 = trial % 3 == 0;
    const Weights weights = Weights::Zeros(
        WeightLayout(config, Partition::OfWeights(mesh), dice.Roll(0, mesh.ranks() - 1)),
        at::TensorOptions(bf16 ? at::kBFloat16 : at::kFloat));
    for (const at::Tensor& block : weights.blocks) block.normal_();
    const WeightChecksums checksums(weights);
    ASSERT_OK(checksums.Verify(weights));

    const Weights own = weights.ViewAs(weights.layout->partition.Divided());
    for (size_t block = 0; !bf16 && block < own.blocks.size(); ++block) {
      const at::Tensor& shard = own.blocks[block];
      EXPECT_EQ(checksums.OfOwnShard(block),
                SumOfWords({shard.const_data_ptr<float>(), static_cast<size_t>(shard.numel())}));
    }

    const std::vector<Slice> slices = weights.layout->HeldSlices();
    const Slice& slice = slices[dice.Roll(0, static_cast<int>(slices.size()) - 1)];
    const at::Tensor bits = ViewOf(weights.blocks, slice).view(bf16 ? at::kShort : at::kInt);
    bits[dice.Roll(0, static_cast<int>(slice.box.rows) - 1)][-1].bitwise_xor_(1
                                                                              << dice.Roll(0, 14));
    const v1::Error error = ErrorIn(checksums.Verify(weights)).value_or(v1::Error());
    ASSERT_EQ(error.kind(), v1::Error::SILENT_CORRUPTION);
    EXPECT_EQ(error.evidence().fields().at("tensor").string_value(),
              weights.layout->tensors[slice.tensor].name);
  }
}

}  // namespace
}  // namespace rankherd
