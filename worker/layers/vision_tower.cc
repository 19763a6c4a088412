#include "worker/layers/vision_tower.h"

#include <algorithm>
#include <cstring>

#include "worker/ops/norm.h"
#include "worker/ops/to_tensor.h"

namespace rankherd {
namespace {

constexpr double kTowerNormEps = 1e-6;

// Returns an image's bytes as [tokens, patches per token, 3, patch, patch].
at::Tensor CutIntoPatches(const wire::Image& image, std::string_view bytes,
                          const VisionConfig& vision, at::Device device) {
  const at::Tensor pixels = at::empty(
      {image.rows(), vision.merge, vision.patch, image.columns(), vision.merge, vision.patch, 3},
      at::kByte);
  TORCH_CHECK(bytes.size() == pixels.nbytes(), "an image has ", bytes.size(),
              " bytes, and its tokens call for ", pixels.nbytes());
  std::memcpy(pixels.data_ptr(), bytes.data(), pixels.nbytes());
  return pixels.to(device, /*non_blocking=*/true)
      .permute({0, 3, 1, 4, 6, 2, 5})
      .reshape({TokensOf(image), -1, 3, vision.patch, vision.patch});
}

at::Tensor AttendWithin(const AttentionKernel& kernel, const at::Tensor& query,
                        const at::Tensor& key, const at::Tensor& value) {
  const AttentionInputs inputs = {Detached(query), Detached(key), Detached(value)};
  const AttentionOutput attended = kernel.Forward(inputs);
  return WithPullback(attended.output, {query, key, value},
                      [&kernel, inputs, attended](const at::Tensor& gradient) {
                        const AttentionInputs found = kernel.Backward(inputs, attended, gradient);
                        return std::vector{found.query, found.key, found.value};
                      });
}

}  // namespace

VisionTower::VisionTower(const VisionConfig& vision, std::span<const wire::Image* const> images,
                         at::TensorOptions options)
    : vision_(vision),
      images_(images.begin(), images.end()),
      options_(options),
      plan_(PlanPatches(images, vision)),
      token_order_(ToIndex(plan_.tokens, options.device())),
      rotation_(Rotary(vision.rope, options)
                    .At(at::stack({ToIndex(plan_.rows, options.device()),
                                   ToIndex(plan_.columns, options.device())}))),
      within_images_(plan_.image_bounds, plan_.image_bounds, /*causal=*/false, options.device()),
      within_windows_(plan_.window_bounds, plan_.window_bounds, /*causal=*/false,
                      options.device()) {}

at::Tensor VisionTower::Patches(const Pixels& pixels) const {
  std::vector<at::Tensor> by_image(images_.size());
  std::ranges::transform(images_, by_image.begin(), [&](const wire::Image* image) {
    TORCH_CHECK(pixels.contains(image->number()), "an image came without its pixels");
    return CutIntoPatches(*image, pixels.at(image->number()), vision_, options_.device());
  });
  const auto by_channel = [&](const std::array<float, 3>& values) {
    return ToTensor(values, options_.dtype(at::kFloat)).view({3, 1, 1});
  };
  const at::Tensor frame = at::cat(by_image)
                               .index_select(0, token_order_)
                               .flatten(0, 1)
                               .to(at::kFloat)
                               .div_(255)
                               .sub_(by_channel(vision_.images.mean))
                               .div_(by_channel(vision_.images.deviation))
                               .to(options_);
  return frame.unsqueeze(2).expand({-1, -1, vision_.frames, -1, -1}).contiguous().flatten(1);
}

Operand VisionTower::Norm(const at::Tensor& x, const at::Tensor& weight,
                          const at::Tensor& bias) const {
  if (vision_.gated) return RmsNorm(x, weight, {kTowerNormEps});
  return Operand::Kept(at::layer_norm(x, weight.sizes(), weight, bias, kTowerNormEps));
}

at::Tensor VisionTower::EmbedPatches(const BlockParams& params, const at::Tensor& patches) const {
  at::Tensor x =
      Linear(Operand::Kept(patches), params[Param::kPatches], params[Param::kPatchesBias]);
  if (vision_.table_side == 0) return x;
  // The position table is interpolated in fp32, because the gradients of many patches accumulate in
  // each of its entries.
  const at::Tensor corners = params[Param::kPositionTable]
                                 .to(at::kFloat)
                                 .index_select(0, ToIndex(plan_.corners, options_.device()));
  const at::Tensor weights = ToTensor(plan_.corner_weights, corners.options()).unsqueeze(1);
  return x + (corners * weights).unflatten(0, {x.size(0), -1}).sum(1).to(x.scalar_type());
}

at::Tensor VisionTower::SelfAttention(int64_t layer, const BlockParams& params,
                                      const at::Tensor& x) const {
  const Operand normed = Norm(x, params[Param::kAttentionNorm], params[Param::kAttentionNormBias]);
  const std::vector<at::Tensor> qkv = Linear(normed, params[Param::kQkv], params[Param::kQkvBias])
                                          .unflatten(1, {3, vision_.heads, -1})
                                          .unbind(1);
  const bool is_full = std::ranges::count(vision_.full_layers, layer) > 0;
  const at::Tensor attended =
      AttendWithin(is_full ? within_images_ : within_windows_, rotation_.Apply(qkv[0]),
                   rotation_.Apply(qkv[1]), qkv[2]);
  return Linear(Operand::Kept(attended.flatten(1)), params[Param::kAttentionOutput],
                params[Param::kAttentionOutputBias]);
}

at::Tensor VisionTower::Mlp(const BlockParams& params, const at::Tensor& x) const {
  const at::Tensor up = Linear(Norm(x, params[Param::kMlpNorm], params[Param::kMlpNormBias]),
                               params[Param::kGateUp], params[Param::kGateUpBias]);
  return Linear(vision_.gated ? Swiglu(up) : Operand::Kept(at::gelu(up, "tanh")),
                params[Param::kDown], params[Param::kDownBias]);
}

at::Tensor VisionTower::Merge(const BlockParams& params, const at::Tensor& x) const {
  const at::Tensor& weight = params[Param::kMlpNorm];
  const at::Tensor merged = Norm(x.view({-1, weight.size(0)}), weight, params[Param::kMlpNormBias])
                                .value.view({token_order_.size(0), -1});
  const at::Tensor up =
      Linear(Operand::Kept(merged), params[Param::kGateUp], params[Param::kGateUpBias]);
  return Linear(Operand::Kept(at::gelu(up)), params[Param::kDown], params[Param::kDownBias]);
}

at::Tensor VisionTower::Run(const BlockLayout& block, const BlockParams& params,
                            const at::Tensor& x) const {
  if (block.kind == BlockLayout::Kind::kPatches) return EmbedPatches(params, x);
  if (block.kind == BlockLayout::Kind::kMerger) return Merge(params, x);
  const at::Tensor mixed = x + SelfAttention(block.index, params, x);
  return mixed + Mlp(params, mixed);
}

}  // namespace rankherd
