#include "worker/rollout/runner.h"

#include <algorithm>
#include <bit>
#include <functional>
#include <utility>

#include "common/math.h"
#include "rankherd/progress.h"
#include "runtime/trace.h"
#include "worker/layers/packed_attention.h"
#include "worker/memory/device.h"

namespace rankherd {
namespace {

enum class PassNeeded : uint8_t { kNone, kText, kImages };

// Under ZeRO 3, every pass over the model needs the weight shards of all replicas, but the replicas
// finish their sequences at different times. So they vote before each pass, and all continue for as
// long as any of them has a sequence left.
PassNeeded VoteOnPass(const DeviceMesh& mesh, PassNeeded own) {
  return static_cast<PassNeeded>(
      mesh.replicas.Agree(static_cast<int64_t>(own), Reduction::kMax, "another_pass"));
}

BlockFetcher::Pass BlocksFor(PassNeeded pass) {
  return pass == PassNeeded::kImages ? BlockFetcher::Pass::kForward
                                     : BlockFetcher::Pass::kForwardWithoutTower;
}

// Rounds `size` up to a bucket, so that a few CUDA graphs cover all sizes. The buckets are at most
// a quarter apart (16, 20, 24, 28, 32, 40 and so on), and at least `least_step` apart.
int64_t GraphSize(int64_t size, int64_t least_step) {
  const auto quarter = static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(size)) / 4);
  return RoundUp(size, std::max(least_step, quarter));
}

}  // namespace

ModelRunner::ModelRunner(const Weights& weights, const DeviceMesh& mesh, KvCache cache,
                         double temperature, bool graphs)
    : weights_(weights),
      mesh_(mesh),
      decoder_(*weights.layout, mesh),
      rotary_(weights.layout->config.rope, weights.options()),
      cache_(std::move(cache)),
      temperature_(temperature) {
  if (graphs && mesh.tensor.size() == 1 && mesh.replicas.size() == 1) graphs_.emplace();
}

std::unique_ptr<BlockFetcher> ModelRunner::BeginPass(ImageFeatures* images,
                                                     const Pixels& pixels) const {
  const PassNeeded pass =
      VoteOnPass(mesh_, images != nullptr ? PassNeeded::kImages : PassNeeded::kText);
  auto blocks = std::make_unique<BlockFetcher>(weights_, mesh_, BlocksFor(pass));
  if (images != nullptr) {
    images->Encode(pixels, [&](size_t block, const at::Tensor& x) {
      ReportProgressOn(mesh_.device);
      return images->RunBlock(block, blocks->Fetch(block), x);
    });
  } else if (pass == PassNeeded::kImages) {
    for (size_t block = 0; block < weights_.layout->embedding_block; ++block) blocks->Fetch(block);
  }
  return blocks;
}

void ModelRunner::Finish() const {
  for (PassNeeded pass; (pass = VoteOnPass(mesh_, PassNeeded::kNone)) != PassNeeded::kNone;)
    BlockFetcher(weights_, mesh_, BlocksFor(pass)).FetchAll();
}

at::Tensor ModelRunner::Forward(BlockFetcher& blocks, const at::Tensor& tokens,
                                const at::Tensor& positions, const ImageFeatures* images,
                                const at::Tensor& ends, AttendInLayer attend) const {
  const WeightLayout& layout = *weights_.layout;
  const Rotation rotation = rotary_.At(positions);
  at::Tensor hidden = decoder_.Embed(blocks.Fetch(layout.embedding_block), tokens);
  if (images != nullptr) images->Embed(hidden);
  for (size_t block = layout.embedding_block + 1; block < layout.head_block(); ++block) {
    ReportProgress();
    hidden = decoder_.Layer(block, blocks.Fetch(block), hidden, rotation,
                            std::bind_front(attend, layout.blocks[block].index));
    if (images != nullptr) hidden = images->AddDeepStack(layout.blocks[block], hidden);
  }
  return decoder_.Head(blocks.Fetch(layout.head_block()), hidden, ends);
}

at::Tensor ModelRunner::Logits(BlockFetcher& blocks, const at::Tensor& normed) const {
  ReportProgress();
  return decoder_.Logits(normed, blocks.Fetch(weights_.layout->unembedding_block()).Unembedding(),
                         temperature_);
}

at::Tensor ModelRunner::Prefill(const wire::MicroBatch& batch, const Pixels& pixels,
                                std::span<const DecodeScheduler::CachedTokens* const> held,
                                const std::vector<int64_t>& ends) const {
  const TraceSpan span("prefill");
  const at::Device device = mesh_.device;
  std::vector<int64_t> places;
  for (const DecodeScheduler::CachedTokens* segment : held) {
    for (int64_t token = 0; token < segment->tokens; ++token)
      places.push_back(cache_.SlotOf(*segment, token));
  }
  const at::Tensor slots = ToIndex(places, device);
  const PackedAttention attention(ShareOfBatch(batch, Mesh(), 0), ProcessGroup(), device);
  const auto attend = [&](int64_t layer, const at::Tensor& query, const at::Tensor& key,
                          const at::Tensor& value) {
    // Only prefill needs the device to report progress. In decoding, the host waits for each token
    // anyway.
    ReportProgressOn(device);
    cache_.Store(layer, slots, key, value);
    return attention(/*layer=*/{}, query, key, value);
  };
  ImageFeatures features(weights_, mesh_, batch, batch);
  ImageFeatures* const images = batch.images().empty() ? nullptr : &features;
  const std::unique_ptr<BlockFetcher> blocks = BeginPass(images, pixels);
  const at::Tensor positions = ToIndex(batch.positions(), device).view({batch.coordinates(), -1});
  return Logits(*blocks, Forward(*blocks, ToIndex(batch.tokens(), device), positions, images,
                                 ToIndex(ends, device), attend));
}

std::vector<at::Tensor> ModelRunner::DecodeInputs(std::span<const Row> rows) const {
  int64_t height = std::ssize(rows);
  int64_t width = 0;
  for (const Row& row : rows)
    width = std::max(width, std::ssize(row.prompt->pages) + std::ssize(row.response->pages));
  if (graphs_) {
    height = GraphSize(height, 8);
    width = GraphSize(width, 1);
  }
  const DecodeScheduler::CachedTokens nothing;
  const DecodeScheduler::CachedTokens spare = {.pages = {cache_.spare_page()}, .tokens = 1};
  const at::Tensor by_row = at::empty({3, height}, at::kLong);
  const at::Tensor table = at::zeros({2, height, width}, at::kInt);
  auto facts = by_row.accessor<int64_t, 2>();
  auto entries = table.accessor<int32_t, 3>();
  for (int64_t i = 0; i < height; ++i) {
    const Row row = i < std::ssize(rows) ? rows[i] : Row{0, 0, &nothing, &spare};
    facts[0][i] = row.token;
    facts[1][i] = row.position;
    facts[2][i] = cache_.SlotOf(*row.response, row.response->tokens - 1);
    int64_t column = 0;
    for (const DecodeScheduler::CachedTokens* held : {row.prompt, row.response}) {
      for (int64_t page = 0; page < std::ssize(held->pages); ++page, ++column) {
        entries[0][i][column] = held->pages[page];
        entries[1][i][column] = static_cast<int32_t>(
            std::min(cache_.page_tokens(), held->tokens - page * cache_.page_tokens()));
      }
    }
  }
  return {by_row.to(mesh_.device, /*non_blocking=*/true),
          table.to(mesh_.device, /*non_blocking=*/true)};
}

at::Tensor ModelRunner::DecodeForward(BlockFetcher& blocks, at::TensorList inputs) const {
  const at::Tensor tokens = inputs[0][0];
  const at::Tensor slots = inputs[0][2];
  const PageTable table = {inputs[1][0], inputs[1][1]};
  const auto attend = [&](int64_t layer, const at::Tensor& query, const at::Tensor& key,
                          const at::Tensor& value) {
    cache_.Store(layer, slots, key, value);
    return cache_.Attend(layer, query, table);
  };
  return Forward(blocks, tokens, inputs[0].narrow(0, 1, 1), /*images=*/nullptr,
                 at::arange(tokens.size(0), tokens.options()), attend);
}

at::Tensor ModelRunner::Decode(std::span<const Row> rows) {
  const TraceSpan span("decode");
  const std::vector<at::Tensor> inputs = DecodeInputs(rows);
  const std::unique_ptr<BlockFetcher> blocks = BeginPass();
  const auto forward = [&](at::TensorList given) { return DecodeForward(*blocks, given); };
  return Logits(*blocks, graphs_ ? graphs_->Run(forward, inputs).narrow(0, 0, std::ssize(rows))
                                 : forward(inputs));
}

}  // namespace rankherd
