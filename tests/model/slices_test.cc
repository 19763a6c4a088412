// What a single process can check of sharded weights: loading, digests, and memory.
#include <fstream>
#include <set>

#include "storage/weight_files.h"
#include "tests/model/fixtures.h"
#include "worker/layers/packed_attention.h"
#include "worker/memory/memory_meter.h"
#include "worker/parallel/digest.h"
#include "worker/parallel/resharder.h"

namespace rankherd {
namespace {

class Slices : public TinyModel {
 protected:
  inline static const Partition kEight = {.tp = 4, .replicas = 2, .divided = true};

  static int64_t BytesReadSoFar() {
    std::string name;
    int64_t bytes = 0;
    std::ifstream("/proc/thread-self/io") >> name >> bytes;
    return bytes;
  }
};

TEST_P(Slices, ARankReadsItsOwnSlicesFromDiskAndNothingElse) {
  const Weights whole = Load();
  const auto stored = ValueOrThrow(LocateWeights(folder(), *whole.layout));
  const TensorInFile& sample = stored.begin()->second;
  const int64_t element_bytes = sample.bytes / c10::multiply_integers(sample.shape);
  for (int rank = 0; rank < kEight.ranks(); ++rank) {
    const Weights part =
        Weights::Zeros(WeightLayout(whole.layout->config, kEight, rank), Options());
    const int64_t start = BytesReadSoFar();
    ASSERT_OK(LocateWeights(folder(), *part.layout));
    const int64_t after_headers = BytesReadSoFar();
    ASSERT_OK(LoadInto(part, folder()));
    const int64_t read = BytesReadSoFar() - after_headers - (after_headers - start);
    // The count is itself read from a file, whose length changes with it.
    EXPECT_NEAR(read, CountElements(part.layout->HeldSlices()) * element_bytes, 16);
    for (const Slice& slice : part.layout->HeldSlices()) {
      const Slice& home = whole.layout->tensors[slice.tensor].slice;
      EXPECT_TRUE(ViewOf(part.blocks, slice).equal(ViewOf(whole.blocks, home.Narrowed(slice.box))));
    }
  }
}

TEST_P(Slices, ADigestTellsOfOneFlippedBitAndOfRowsOrColumnsInTheWrongPlace) {
  for (const at::ScalarType type : {at::kFloat, at::kBFloat16}) {
    const Weights weights = Load(type);
    const Slice slice = weights.layout->tensors.front().slice;
    const auto digest = [&] {
      return DigestOf(weights.blocks, {&slice, 1}, Alone().device).item<int64_t>();
    };
    const at::Tensor matrix = ViewOf(weights.blocks, slice);
    std::set<int64_t> seen = {digest()};
    weights.blocks[0].view(at::kByte)[8].bitwise_xor_(1);
    EXPECT_TRUE(seen.insert(digest()).second);
    for (const int axis : {0, 1}) {
      matrix.narrow(axis, 3, 2).copy_(matrix.narrow(axis, 3, 2).flip(axis));
      EXPECT_TRUE(seen.insert(digest()).second);
    }
  }
}

TEST_P(Slices, WeightsThatChangeAfterTheirMoveFailItsCheck) {
  const Weights from = Load();
  const Weights to = Weights::Zeros(WeightLayout(from.layout->config, kEight, 5), Options());
  const std::vector<Slice> wanted = to.layout->HeldSlices();
  const Route route = PlanRoute(
      ShardMap(from.layout->config, {}), [&](int /*member*/) { return std::vector(wanted); }, 0, 1);
  const Resharder resharder(ProcessGroup(), route, Options(), 1 << 20);
  resharder.Move(from.blocks, to.blocks, "test");
  const auto digest = [&] { return DigestOf(to.blocks, wanted, Alone().device).item<int64_t>(); };
  EXPECT_EQ(digest(), resharder.ExpectedDigest(from.blocks));
  ViewOf(to.blocks, wanted.back())[0][0].add_(1e-3);
  EXPECT_NE(digest(), resharder.ExpectedDigest(from.blocks));
}

INSTANTIATE_TEST_SUITE_P(Each, Slices, EveryModelAndDevice(), ModelAndDeviceName);

using Attention = TinyModel;

TEST_P(Attention, ItsMemoryIsLinearInTheLength) {
  const auto peak = [&](int length, at::ScalarType type) {
    wire::MicroBatch batch;
    const std::vector<int32_t> tokens(length);
    AddSegment(batch, tokens, AddSegment(batch, tokens));
    const at::Tensor x = at::ones({int64_t{2} * length, 6, 32}, Options(type)).requires_grad_();
    const at::Tensor ones = at::ones({x.size(0), 1, 32}, x.options());
    const PackedAttention attention(ShareOfBatch(batch, {}, 0), ProcessGroup(), x.device());
    const MemoryMeter memory(x.device());
    const int64_t before = memory.Read().held_bytes();
    attention("", {x, 2, {ones, ones}}).sum().backward();
    return static_cast<double>(memory.Read().peak_bytes() - before);
  };
  EXPECT_LT(peak(4096, at::kFloat), 4.2 * peak(1024, at::kFloat));
  if (Options().device().is_cuda()) {
    EXPECT_LT(peak(4096, at::kBFloat16), 4.2 * peak(1024, at::kBFloat16));
  }
}

INSTANTIATE_TEST_SUITE_P(Each, Attention,
                         testing::Combine(testing::Values("none"),
                                          testing::Values("cpu", "cuda:0")),
                         ModelAndDeviceName);

}  // namespace
}  // namespace rankherd
