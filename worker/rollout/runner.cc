#include "worker/rollout/runner.h"

#include <algorithm>
#include <bit>
#include <functional>
#include <utility>

#include "common/trace.h"
#include "rankherd/progress.h"
#include "worker/model/device.h"
#include "worker/model/packed_attention.h"

namespace rankherd {
namespace {

// Under ZeRO 3, every pass over the model needs the shards of all replicas, whose sequences end at
// different times. So they vote before each pass, and go on for as long as any has a sequence left.
bool AnotherPass(const DeviceMesh& mesh, bool wanted) {
  return mesh.replicas.Agree(wanted ? 1 : 0, Reduction::kMax, "another_pass") == 1;
}

// Sizes that few graphs cover, at most a quarter larger: ..., 16, 20, 24, 28, 32, 40, ...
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
  if (graphs && mesh.tensor.size() == 1 && mesh.replicas.size() == 1) replayer_.emplace();
}

BlockFetcher ModelRunner::BeginPass() const {
  AnotherPass(mesh_, /*wanted=*/true);
  return {weights_, mesh_.replicas, BlockFetcher::Pass::kForward};
}

void ModelRunner::Finish() const {
  while (AnotherPass(mesh_, /*wanted=*/false))
    BlockFetcher(weights_, mesh_.replicas, BlockFetcher::Pass::kForward).FetchAll();
}

at::Tensor ModelRunner::Forward(BlockFetcher& blocks, const at::Tensor& tokens,
                                const at::Tensor& positions, const at::Tensor& ends,
                                AttendInLayer attend) const {
  const WeightLayout& layout = *weights_.layout;
  const Rotation rotation = rotary_.At(positions.unsqueeze(0));
  at::Tensor stream = decoder_.Embed(blocks.Fetch(0), tokens);
  for (int64_t layer = 0; layer < layout.config.layers; ++layer) {
    ReportProgress();
    stream = decoder_.Layer(layer + 1, blocks.Fetch(layer + 1), stream, rotation,
                            std::bind_front(attend, layer));
  }
  return decoder_.Head(blocks.Fetch(layout.head_block()), stream, ends);
}

at::Tensor ModelRunner::Logits(BlockFetcher& blocks, const at::Tensor& normed) const {
  ReportProgress();
  return decoder_.Logits(normed, blocks.Fetch(weights_.layout->unembedding_block()).Unembedding(),
                         temperature_);
}

at::Tensor ModelRunner::Prefill(const wire::MicroBatch& batch,
                                std::span<const DecodeSchedule::Held* const> held,
                                const std::vector<int64_t>& ends) const {
  const TraceSpan span("prefill");
  const at::Device device = mesh_.device;
  std::vector<int64_t> places;
  for (const DecodeSchedule::Held* segment : held) {
    for (int64_t token = 0; token < segment->tokens; ++token)
      places.push_back(cache_.SlotOf(*segment, token));
  }
  const at::Tensor slots = ToIndex(places, device);
  const PackedAttention attention(ShareOfBatch(batch, Mesh(), 0), Group(), device);
  const auto attend = [&](int64_t layer, const at::Tensor& query, const at::Tensor& key,
                          const at::Tensor& value) {
    ReportProgressOn(device);  // In decoding, the host waits for each token anyway.
    cache_.Store(layer, slots, key, value);
    return attention(/*layer=*/{}, query, key, value);
  };
  BlockFetcher blocks = BeginPass();
  return Logits(blocks, Forward(blocks, ToIndex(batch.tokens(), device),
                                ToIndex(batch.positions(), device), ToIndex(ends, device), attend));
}

std::vector<at::Tensor> ModelRunner::DecodeInputs(std::span<const Row> rows) const {
  int64_t height = std::ssize(rows);
  int64_t width = 0;
  for (const Row& row : rows)
    width = std::max(width, std::ssize(row.prompt->pages) + std::ssize(row.response->pages));
  if (replayer_) {
    height = GraphSize(height, 8);
    width = GraphSize(width, 1);
  }
  const DecodeSchedule::Held nothing;
  const DecodeSchedule::Held spare = {.pages = {cache_.spare_page()}, .tokens = 1};
  const at::Tensor by_row = at::empty({3, height}, at::kLong);
  const at::Tensor table = at::zeros({2, height, width}, at::kInt);
  auto facts = by_row.accessor<int64_t, 2>();
  auto entries = table.accessor<int32_t, 3>();
  for (int64_t i = 0; i < height; ++i) {
    const Row row = i < std::ssize(rows) ? rows[i] : Row{0, &nothing, &spare};
    facts[0][i] = row.token;
    facts[1][i] = row.prompt->tokens + row.response->tokens - 1;
    facts[2][i] = cache_.SlotOf(*row.response, row.response->tokens - 1);
    int64_t column = 0;
    for (const DecodeSchedule::Held* held : {row.prompt, row.response}) {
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
  return Forward(blocks, tokens, inputs[0][1], at::arange(tokens.size(0), tokens.options()),
                 attend);
}

at::Tensor ModelRunner::Decode(std::span<const Row> rows) {
  const TraceSpan span("decode");
  const std::vector<at::Tensor> inputs = DecodeInputs(rows);
  BlockFetcher blocks = BeginPass();
  const auto forward = [&](at::TensorList given) { return DecodeForward(blocks, given); };
  return Logits(blocks, replayer_ ? replayer_->Run(forward, inputs).narrow(0, 0, std::ssize(rows))
                                  : forward(inputs));
}

}  // namespace rankherd
