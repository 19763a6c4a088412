#include "worker/rollout/runner.h"

#include <algorithm>
#include <array>
#include <bit>
#include <functional>
#include <utility>

#include "common/log.h"
#include "common/math.h"
#include "rankherd/progress.h"
#include "runtime/trace.h"
#include "worker/memory/device.h"
#include "worker/ops/dispatch.h"
#include "worker/ops/to_tensor.h"
#include "worker/rollout/cached_context.h"
#include "worker/rollout/sampler.h"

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

// Returns the reason why this rank cannot decode with graphs, or an empty string if it can.
std::string WhyNoGraphs(const Weights& weights, const DeviceMesh& mesh) {
  if (mesh.replicas.size() > 1) return "the rollout gathers its weights with ZeRO 3";
  if (mesh.device.is_cpu()) return "";
  if (ThisProcessor().gpu_kernels == nullptr) return "they need the fused kernels";
  if (!AreExpertsCapturable(*weights.layout, weights.blocks.front()))
    return "these experts have no grouped GEMM on this GPU and in this precision";
  static const bool passes_trial = [&] {
    const absl::Status status = CudaGraphCache::TryOn(mesh.device);
    if (!status.ok()) WarnOfGpuFault(status, "CUDA graphs");
    return status.ok();
  }();
  return passes_trial ? "" : "they have failed their trial";
}

bool AgreeOnGraphs(const Weights& weights, const DeviceMesh& mesh) {
  const std::string reason = WhyNoGraphs(weights, mesh);
  if (!reason.empty()) RH_LOG(kInfo, "decoding goes without CUDA graphs, because ", reason);
  return mesh.tensor.Agree(reason.empty() ? 1 : 0, Reduction::kMin, "graphs") == 1;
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

std::vector<Rotary> RotariesOf(const Weights& weights) {
  std::vector<Rotary> rotaries;
  for (const Rope& rope : weights.layout->config.ropes)
    rotaries.emplace_back(rope, weights.options());
  return rotaries;
}

int64_t ExactWidth(int64_t width) { return width; }
int64_t GraphWidth(int64_t width) { return GraphSize(width, 2); }

}  // namespace

ModelRunner::ModelRunner(const Weights& weights, const DeviceMesh& mesh, CachePlan plan,
                         const CacheLimits& limits, bool graphs)
    : weights_(weights),
      mesh_(mesh),
      decoder_(*weights.layout, mesh),
      rotaries_(RotariesOf(weights)),
      uses_graphs_(graphs && AgreeOnGraphs(weights, mesh)),
      cache_(weights, std::move(plan), limits, /*stable=*/uses_graphs_) {
  if (uses_graphs_)
    last_drawn_ = at::zeros({limits.rows}, at::TensorOptions(mesh.device).dtype(at::kLong));
}

void ModelRunner::Release() {
  cache_.Free();
  was_released_ = true;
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

bool ModelRunner::RunIdle() const {
  const PassNeeded pass = VoteOnPass(mesh_, PassNeeded::kNone);
  if (pass != PassNeeded::kNone) BlockFetcher(weights_, mesh_, BlocksFor(pass)).FetchAll();
  return pass != PassNeeded::kNone;
}

std::vector<Rotation> ModelRunner::RotationsAt(const at::Tensor& positions) const {
  std::vector<Rotation> rotations;
  rotations.reserve(rotaries_.size());
  for (const Rotary& rotary : rotaries_) rotations.push_back(rotary.At(positions));
  return rotations;
}

at::Tensor ModelRunner::Forward(BlockFetcher& blocks, const at::Tensor& tokens,
                                const ImageFeatures* images, const at::Tensor& ends,
                                const PassContext& context) const {
  const WeightLayout& layout = *weights_.layout;
  Residual hidden = {decoder_.Embed(blocks.Fetch(layout.embedding_block), tokens)};
  if (images != nullptr) images->Embed(hidden.base);
  for (size_t block = layout.embedding_block + 1; block < layout.head_block(); ++block) {
    ReportProgress();
    hidden = decoder_.Layer(block, blocks.Fetch(block), hidden, context);
    if (images != nullptr) hidden = {images->AddDeepStack(layout.blocks[block], hidden.Sum())};
  }
  return decoder_.Head(blocks.Fetch(layout.head_block()), hidden.Sum(), ends);
}

at::Tensor ModelRunner::UnembeddingIn(BlockFetcher& blocks) const {
  return blocks.Fetch(weights_.layout->unembedding_block()).Unembedding();
}

at::Tensor ModelRunner::Sample(const at::Tensor& unembedding, const at::Tensor& normed,
                               const at::Tensor& settings) const {
  ReportProgress();
  const at::Tensor logits = decoder_.Logits(normed, unembedding, /*temperature=*/1);
  const TraceSpan span("sample");
  return SampleVocabParallel(mesh_.tensor, logits, weights_.layout->config.vocab_size, settings);
}

at::Tensor ModelRunner::RunProbes(const at::Tensor& unembedding, const at::Tensor& normed,
                                  const at::Tensor& tokens, int64_t top) const {
  // A whole prompt's logits would take gigabytes.
  constexpr int64_t kRowsAtOnce = 64;
  std::vector<at::Tensor> parts;
  for (int64_t first = 0; first < normed.size(0); first += kRowsAtOnce) {
    ReportProgress();
    const int64_t end = first + kRowsAtOnce;
    parts.push_back(ProbeVocabParallel(
        mesh_.tensor, decoder_.Logits(normed.slice(0, first, end), unembedding, /*temperature=*/1),
        weights_.layout->config.vocab_size, tokens.slice(0, first, end), top));
  }
  return at::cat(parts);
}

ModelRunner::Outputs ModelRunner::Run(std::span<const Span> spans, std::span<const Draw> draws,
                                      std::span<const Probe> probes, int64_t top) {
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
  std::vector<DrawSettings> settings;
  for (const Draw& draw : draws) {
    ends.push_back(starts[draw.place.span] + draw.place.offset);
    settings.push_back(draw.settings);
  }
  // A pass that samples nothing still runs the head, whose weights other replicas may need.
  ends.resize(std::max<size_t>(1, ends.size()));
  settings.resize(ends.size());
  std::vector<int64_t> probed;
  for (const Probe& probe : probes) {
    ends.push_back(starts[probe.place.span] + probe.place.offset);
    probed.push_back(probe.token);
  }
  Outputs outputs = chunks.empty() && probes.empty()
                        ? Outputs{Decode(rows, ends, settings)}
                        : PrefillAndDecode(rows, chunks, ends, settings, probed, top);
  outputs.drawn = outputs.drawn.narrow(0, 0, std::ssize(draws));
  if (uses_graphs_) last_drawn_.narrow(0, 0, std::ssize(draws)).copy_(outputs.drawn.select(1, 0));
  return outputs;
}

ModelRunner::Outputs ModelRunner::PrefillAndDecode(std::span<const Span> rows,
                                                   std::span<const Span> chunks,
                                                   const std::vector<int64_t>& ends,
                                                   const std::vector<DrawSettings>& settings,
                                                   const std::vector<int64_t>& probed,
                                                   int64_t top) const {
  const TraceSpan trace("prefill");
  const at::Device device = mesh_.device;
  PackedSpans packed;
  for (const std::span<const Span> spans : {rows, chunks}) {
    for (const Span& span : spans) packed.Add(span);
  }
  std::vector<at::Tensor> of_rows;
  if (!rows.empty())
    of_rows = CachedContext::DescribeRows(cache_, rows, std::ssize(rows), ExactWidth);
  for (at::Tensor& tensor : of_rows) tensor = tensor.to(device, /*non_blocking=*/true);
  const CachedContext context(*weights_.layout, cache_, RotationsAt(packed.Positions(device)),
                              of_rows, chunks);
  ImageFeatures features(weights_, mesh_, packed.batch(), packed.batch());
  ImageFeatures* const images = packed.batch().images().empty() ? nullptr : &features;
  const std::unique_ptr<BlockFetcher> blocks = BeginPass(images, packed.pixels());
  const at::Tensor normed = Forward(*blocks, ToIndex(packed.batch().tokens(), device), images,
                                    ToIndex(ends, device), context);
  const at::Tensor unembedding = UnembeddingIn(*blocks);
  const int64_t draws = std::ssize(settings);
  const at::Tensor drawn = Sample(unembedding, normed.slice(0, 0, draws),
                                  ToSettingsTensor(settings).to(device, /*non_blocking=*/true));
  if (probed.empty()) return {drawn};
  const at::Tensor given = ToIndex(probed, device);
  const at::Tensor own = drawn.select(1, 0).to(at::kLong).index_select(0, (~given).clamp_min_(0));
  return {drawn,
          RunProbes(unembedding, normed.slice(0, draws), at::where(given < 0, own, given), top)};
}

at::Tensor ModelRunner::DecodeAndSample(BlockFetcher& blocks, at::TensorList inputs) const {
  const at::TensorList rows = inputs.slice(2);
  at::Tensor tokens = rows[0][CachedContext::kTokens];
  // A negative token is the complement of an index into the previous pass's draws.
  if (uses_graphs_)
    tokens = at::where(tokens < 0, last_drawn_.index_select(0, (~tokens).clamp_min_(0)), tokens);
  const CachedContext context(*weights_.layout, cache_,
                              RotationsAt(rows[0].narrow(0, CachedContext::kPositions, 1)), rows,
                              /*chunks=*/{});
  const at::Tensor normed = Forward(blocks, tokens, /*images=*/nullptr, inputs[0], context);
  return Sample(UnembeddingIn(blocks), normed, inputs[1]);
}

void ModelRunner::DropStaleGraphs() {
  std::vector<std::pair<const void*, int64_t>> places;
  const auto add = [&](const std::vector<at::Tensor>& tensors) {
    for (const at::Tensor& tensor : tensors)
      places.emplace_back(tensor.const_data_ptr(), tensor.numel());
  };
  add(weights_.blocks);
  for (const CacheKind kind : kCacheKinds) add(cache_.Of(kind).tensors());
  bool are_stale = places != captured_;
  // Tensor-parallel ranks must capture together. Their caches grow alike, but offloaded weights may
  // come back to their old addresses on only some of them.
  if (std::exchange(was_released_, false))
    are_stale = mesh_.tensor.Agree(are_stale ? 1 : 0, Reduction::kMax, "stale_graphs") == 1;
  if (!are_stale) return;
  captured_ = std::move(places);
  graphs_.emplace(mesh_.device, mesh_.tensor);
}

at::Tensor ModelRunner::Decode(std::span<const Span> rows, std::vector<int64_t> ends,
                               std::vector<DrawSettings> settings) {
  const TraceSpan trace("decode");
  int64_t height = std::ssize(rows);
  if (uses_graphs_) {
    DropStaleGraphs();
    height = GraphSize(std::max(height, std::ssize(ends)), 8);
    ends.resize(height);
    settings.resize(height);
  }
  std::vector inputs = {at::tensor(ends), ToSettingsTensor(settings)};
  std::ranges::move(
      CachedContext::DescribeRows(cache_, rows, height, uses_graphs_ ? GraphWidth : ExactWidth),
      std::back_inserter(inputs));
  for (at::Tensor& input : inputs) {
    input =
        graphs_ ? StagedFor(mesh_.device, input) : input.to(mesh_.device, /*non_blocking=*/true);
  }
  const std::unique_ptr<BlockFetcher> blocks = BeginPass();
  const auto decode = [&](at::TensorList given) { return DecodeAndSample(*blocks, given); };
  const auto protect = [&](at::TensorList given) {
    CachedContext::ProtectStates(cache_, given.slice(2));
  };
  return graphs_ ? graphs_->Run(decode, inputs, protect) : decode(inputs);
}

}  // namespace rankherd
