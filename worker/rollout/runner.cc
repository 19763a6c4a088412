#include "worker/rollout/runner.h"

#include <algorithm>
#include <array>
#include <bit>
#include <functional>
#include <utility>

#include "common/math.h"
#include "rankherd/progress.h"
#include "runtime/trace.h"
#include "worker/memory/device.h"
#include "worker/rollout/chunk_attention.h"

namespace rankherd {
namespace {

enum class PassNeeded : uint8_t { kNone, kText, kImages };

// Under ZeRO 3, every pass over the model needs the weight shards of all replicas, but the replicas
// have different work. So they vote before each pass, and all take part if any of them has a
// sequence to run.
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

// PackedSpans lays the tokens of a pass end to end.
class PackedSpans {
 public:
  void Add(const ModelRunner::Span& span) {
    for (int64_t index = span.first; index < span.first + span.count; ++index) {
      batch_.add_tokens(span.TokenAt(index));
      batch_.add_image_tokens(0);
      positions_.push_back(MropePositionAt(index, span.prompt->images()));
    }
    for (const wire::Image& image : span.prompt->images()) AddOverlap(span, image);
  }

  // Returns a micro-batch that has only tokens and images, which is all that ImageFeatures reads.
  const wire::MicroBatch& batch() const { return batch_; }
  const Pixels& pixels() const { return pixels_; }

  // Returns the positions as [coordinates, tokens]. Without an image, one coordinate is enough.
  at::Tensor Positions(at::Device device) const {
    const int64_t coordinates = batch_.images().empty() ? 1 : 3;
    std::vector<int64_t> by_axis;
    for (int64_t axis = 0; axis < coordinates; ++axis) {
      for (const auto& position : positions_) by_axis.push_back(position[axis]);
    }
    return ToIndex(by_axis, device).view({coordinates, -1});
  }

 private:
  // If the span has only a part of an image, the whole image is encoded, and that part is used.
  void AddOverlap(const ModelRunner::Span& span, const wire::Image& image) {
    const int64_t end = span.first + span.count;
    const int64_t from = std::max<int64_t>(span.first, image.start());
    const int64_t to = std::min<int64_t>(end, image.start() + TokensOf(image));
    if (from >= to) return;
    for (int64_t index = from; index < to; ++index) {
      batch_.set_image_tokens(static_cast<int>(batch_.tokens_size() - end + index),
                              static_cast<int>(image_tokens_ + index - image.start() + 1));
    }
    image_tokens_ += TokensOf(image);
    const int number = batch_.images_size();
    (*batch_.add_images() = image).set_number(number);
    pixels_[number] = span.prompt->pixels(image.number());
  }

  wire::MicroBatch batch_;
  std::vector<std::array<int64_t, 3>> positions_;
  Pixels pixels_;
  int64_t image_tokens_ = 0;
};

}  // namespace

int32_t ModelRunner::Span::TokenAt(int64_t index) const {
  return index < prompt->tokens_size() ? prompt->tokens(static_cast<int>(index))
                                       : response[index - prompt->tokens_size()];
}

bool ModelRunner::Span::IsDecoded() const {
  return count == 1 && std::ranges::none_of(prompt->images(), [&](const wire::Image& image) {
           return first >= image.start() && first < image.start() + TokensOf(image);
         });
}

ModelRunner::ModelRunner(const Weights& weights, const DeviceMesh& mesh,
                         const DecodeScheduler::Limits& limits, bool graphs)
    : weights_(weights),
      mesh_(mesh),
      decoder_(*weights.layout, mesh),
      rotary_(weights.layout->config.rope, weights.options()),
      uses_graphs_(graphs && mesh.tensor.size() == 1 && mesh.replicas.size() == 1),
      cache_(weights, limits.pages, limits.page_tokens, /*stable=*/uses_graphs_) {}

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

bool ModelRunner::RunIdle() const {
  const PassNeeded pass = VoteOnPass(mesh_, PassNeeded::kNone);
  if (pass != PassNeeded::kNone) BlockFetcher(weights_, mesh_, BlocksFor(pass)).FetchAll();
  return pass != PassNeeded::kNone;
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
                         /*temperature=*/1);
}

at::Tensor ModelRunner::Run(std::span<const Span> spans,
                            std::span<const DecodeScheduler::Output> outputs) {
  std::vector<Span> rows;
  std::vector<Span> chunks;
  std::vector<int64_t> starts;
  int64_t row = 0;
  int64_t token = std::ranges::count_if(spans, &Span::IsDecoded);
  for (const Span& span : spans) {
    (span.IsDecoded() ? rows : chunks).push_back(span);
    starts.push_back(span.IsDecoded() ? row++ : std::exchange(token, token + span.count));
  }
  std::vector<int64_t> ends;
  for (const auto& [span, offset] : outputs) ends.push_back(starts[span] + offset);
  // A pass that samples nothing still runs the head, whose weights other replicas may need.
  if (ends.empty()) ends.push_back(0);
  return chunks.empty() ? Decode(rows, ends) : PrefillAndDecode(rows, chunks, ends);
}

at::Tensor ModelRunner::PrefillAndDecode(std::span<const Span> rows, std::span<const Span> chunks,
                                         const std::vector<int64_t>& ends) const {
  const TraceSpan trace("prefill");
  const at::Device device = mesh_.device;
  PackedSpans packed;
  std::vector<int64_t> places;
  std::vector<ChunkAttention::Chunk> contexts;
  for (const Span& row : rows) {
    packed.Add(row);
    places.push_back(cache_.LastSlotOf(row.table->back()));
  }
  for (const Span& chunk : chunks) {
    packed.Add(chunk);
    std::vector<int64_t> all = cache_.SlotsOf(*chunk.table);
    places.insert(places.end(), all.begin() + chunk.first, all.end());
    all.resize(chunk.first);
    contexts.push_back({chunk.count, std::move(all)});
  }

  const at::Tensor slots = ToIndex(places, device);
  const at::Tensor table = rows.empty() ? at::Tensor() : DecodeInputs(rows, /*padded=*/false)[1];
  const ChunkAttention attention(contexts, device);
  const int64_t split = std::ssize(rows);
  const auto attend = [&](int64_t layer, const at::Tensor& query, const at::Tensor& key,
                          const at::Tensor& value) {
    // Only prefill needs the device to report progress. In decoding, the host waits for each token
    // anyway.
    ReportProgressOn(device);
    cache_.Store(layer, slots, key, value);
    at::Tensor prefilled = attention(
        cache_, layer, {query.slice(0, split), key.slice(0, split), value.slice(0, split)});
    if (rows.empty()) return prefilled;
    return at::cat(
        {cache_.Attend(layer, query.slice(0, 0, split), {table[0], table[1]}), prefilled});
  };
  ImageFeatures features(weights_, mesh_, packed.batch(), packed.batch());
  ImageFeatures* const images = packed.batch().images().empty() ? nullptr : &features;
  const std::unique_ptr<BlockFetcher> blocks = BeginPass(images, packed.pixels());
  return Logits(*blocks, Forward(*blocks, ToIndex(packed.batch().tokens(), device),
                                 packed.Positions(device), images, ToIndex(ends, device), attend));
}

std::vector<at::Tensor> ModelRunner::DecodeInputs(std::span<const Span> rows, bool padded) const {
  int64_t height = std::ssize(rows);
  int64_t width = 0;
  for (const Span& row : rows) width = std::max(width, std::ssize(*row.table));
  if (padded) {
    height = GraphSize(height, 8);
    width = GraphSize(width, 2);
  }
  const BlockTable spare = {{cache_.spare_page(), 1}};
  const at::Tensor by_row = at::zeros({3, height}, at::kLong);
  const at::Tensor table = at::zeros({2, height, width}, at::kInt);
  auto facts = by_row.accessor<int64_t, 2>();
  auto entries = table.accessor<int32_t, 3>();
  for (int64_t i = 0; i < height; ++i) {
    const bool is_real = i < std::ssize(rows);
    const BlockTable& runs = is_real ? *rows[i].table : spare;
    if (is_real) {
      facts[0][i] = rows[i].TokenAt(rows[i].first);
      facts[1][i] = MropePositionAt(rows[i].first, rows[i].prompt->images()).front();
    }
    facts[2][i] = cache_.LastSlotOf(runs.back());
    for (int64_t column = 0; column < std::ssize(runs); ++column) {
      entries[0][i][column] = runs[column].page;
      entries[1][i][column] = runs[column].tokens;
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

void ModelRunner::DropStaleGraphs() {
  std::vector<std::pair<const void*, int64_t>> places;
  for (const std::vector<at::Tensor>* tensors : {&weights_.blocks, &cache_.tensors()}) {
    for (const at::Tensor& tensor : *tensors)
      places.emplace_back(tensor.const_data_ptr(), tensor.numel());
  }
  if (places == captured_) return;
  captured_ = std::move(places);
  graphs_.emplace();
}

at::Tensor ModelRunner::Decode(std::span<const Span> rows, const std::vector<int64_t>& ends) {
  const TraceSpan trace("decode");
  if (uses_graphs_) DropStaleGraphs();
  const std::vector<at::Tensor> inputs = DecodeInputs(rows, /*padded=*/uses_graphs_);
  const std::unique_ptr<BlockFetcher> blocks = BeginPass();
  const auto forward = [&](at::TensorList given) { return DecodeForward(*blocks, given); };
  const at::Tensor normed = graphs_ ? graphs_->Run(forward, inputs) : forward(inputs);
  const bool wants_each_row = ends.size() == rows.size() && std::ranges::is_sorted(ends);
  return Logits(*blocks, wants_each_row ? normed.narrow(0, 0, std::ssize(rows))
                                        : normed.index_select(0, ToIndex(ends, mesh_.device)));
}

}  // namespace rankherd
