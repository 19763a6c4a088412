#include "worker/ops/heads.h"

#include <cstring>

#include "common/math.h"
#include "worker/ops/gpu/launch.h"
#include "worker/ops/norm.h"
#include "worker/ops/pullback.h"
#include "worker/ops/rows.h"

namespace rankherd {
namespace {

bool SuitsGpuHeads(const ProjectedHeads& in, int64_t heads) {
  return SuitsGpuKernels(in.rotation.cos) &&
         (!in.query_norm.defined() || heads + in.kv_heads <= gpu::HeadInputs::kMaxNormedHeads);
}

gpu::HeadInputs GpuHeadInputs(const ProjectedHeads& in, int64_t heads, int64_t dim) {
  return {gpu::Input(in.qkv),
          gpu::Input(in.query_norm),
          gpu::Input(in.key_norm),
          gpu::Input(in.rotation.cos),
          gpu::Input(in.rotation.sin),
          static_cast<int>(heads),
          static_cast<int>(in.kv_heads),
          static_cast<int>(dim),
          static_cast<float>(in.norm.eps),
          in.norm.offset};
}

int64_t HeadWork(const at::Tensor& qkv) {
  return qkv.size(1) * DivideUp(qkv.size(2) / 2, gpu::kPack);
}

int64_t QueryHeads(const ProjectedHeads& in) { return in.qkv.size(1) - 2 * in.kv_heads; }

void RotateOnGpu(const ProjectedHeads& in, const RotatedHeads& out, int64_t copies,
                 const CachedLayer& cache, const at::Tensor& slots) {
  const auto by_slot = [](const at::Tensor& x) {
    return gpu::Output(x.defined() ? x.transpose(0, 1) : x);
  };
  gpu::Launch(
      gpu::HeadsForward{GpuHeadInputs(in, QueryHeads(in), in.qkv.size(2)), gpu::Output(out.query),
                        static_cast<int>(copies),
                        static_cast<int>(QueryHeads(in) / out.query.size(1)),
                        gpu::Output(out.pairs.defined() ? out.pairs.flatten(1, 2) : out.pairs),
                        gpu::ListOf<int64_t>(slots), by_slot(cache.keys), by_slot(cache.values)},
      in.qkv.size(0), HeadWork(in.qkv));
}

// Copies `tokens`, [tokens, kv_heads, dim], into `cache`, [kv_heads, slots, dim].
void CopyToSlots(const at::Tensor& cache, const at::Tensor& slots, const at::Tensor& tokens) {
  if (CpuKernelsFor(cache) == nullptr) {
    cache.index_copy_(1, slots, tokens.transpose(0, 1));
    return;
  }
  // On the CPU, index_copy_ computes an address for each element, so copying whole rows is faster.
  const int64_t heads = cache.size(0);
  const int64_t* slot_of = slots.const_data_ptr<int64_t>();
  const TensorRows from(tokens);
  const TensorRows to(cache);
  ForEachRow(from, [&, stride = cache.size(1), size = cache.element_size()](int64_t row) {
    std::memcpy(to[row % heads * stride + slot_of[row / heads]], from[row], to.width() * size);
  });
}

}  // namespace

at::Tensor QueriesForPages(const at::Tensor& query, int64_t kv_heads, int64_t copies) {
  return query.unflatten(1, {kv_heads, -1})
      .transpose(1, 2)
      .unsqueeze(1)
      .expand({-1, copies, -1, -1, -1})
      .contiguous()
      .flatten(0, 2);
}

RotatedHeads ProjectedHeads::RotateAndStore(const CachedLayer& cache,
                                            const at::Tensor& slots) const {
  const at::Tensor x = Detached(qkv);
  const int64_t heads = QueryHeads(*this);
  if (SuitsGpuHeads(*this, heads)) {
    RotatedHeads out = {x.new_empty({x.size(0), heads, x.size(2)}),
                        x.new_empty({x.size(0), 2, kv_heads, x.size(2)})};
    RotateOnGpu(*this, out, /*copies=*/1, cache, slots);
    return out;
  }
  const auto rotated = [&](const at::Tensor& part, const at::Tensor& weight) {
    return rotation.Apply(weight.defined() ? RmsNorm(part, Detached(weight), norm).value : part);
  };
  const std::vector<at::Tensor> parts = x.split_with_sizes({heads, kv_heads, kv_heads}, 1);
  const at::Tensor key = rotated(parts[1], key_norm);
  if (slots.defined()) {
    CopyToSlots(cache.keys, slots, key);
    CopyToSlots(cache.values, slots, parts[2]);
  }
  return {rotated(parts[0], query_norm), at::stack({key, parts[2]}, 1)};
}

at::Tensor ProjectedHeads::RotateForPages(const CachedLayer& cache, const at::Tensor& slots,
                                          int64_t copies) const {
  const int64_t heads = QueryHeads(*this);
  if (!SuitsGpuHeads(*this, heads))
    return QueriesForPages(RotateAndStore(cache, slots).query, kv_heads, copies);
  at::Tensor query =
      qkv.new_empty({qkv.size(0) * copies * heads / kv_heads, kv_heads, qkv.size(2)});
  RotateOnGpu(*this, {query, {}}, copies, cache, slots);
  return query;
}

ProjectedHeads ProjectedHeads::ForBackward() const {
  ProjectedHeads kept = *this;
  kept.qkv = query_norm.defined() ? Detached(qkv) : at::Tensor();
  return kept;
}

at::Tensor ProjectedHeads::Backward(const AttentionInputs& gradients) const {
  const auto& [query, key, value] = gradients;
  const int64_t tokens = query.size(0);
  const int64_t heads = query.size(1);
  if (SuitsGpuHeads(*this, heads)) {
    at::Tensor out = query.new_empty({tokens, heads + 2 * kv_heads, query.size(2)});
    const at::Tensor terms = GradientOf(query_norm).defined()
                                 ? query_norm.grad().new_empty({tokens, 2, query.size(2)})
                                 : at::Tensor();
    gpu::Launch(gpu::HeadsBackward{GpuHeadInputs(*this, heads, query.size(2)), gpu::Input(query),
                                   gpu::Input(key), gpu::Input(value), gpu::Output(out),
                                   gpu::Output(terms)},
                tokens, HeadWork(out));
    if (terms.defined()) {
      AddColumnSums(query_norm.grad(), terms.select(1, 0));
      AddColumnSums(key_norm.grad(), terms.select(1, 1));
    }
    return out;
  }
  const auto summed = [&](const at::Tensor& x) {
    return x.size(1) == kv_heads ? x : x.unflatten(1, {kv_heads, -1}).sum(2);
  };
  const auto before_norm = [&](const at::Tensor& gradient, const at::Tensor& weight,
                               int64_t first) {
    at::Tensor unrotated = rotation.Undo(gradient);
    if (!weight.defined()) return unrotated;
    return NormGradient(Detached(qkv).narrow(1, first, gradient.size(1)), Detached(weight), norm,
                        unrotated, GradientOf(weight));
  };
  return at::cat(
      {before_norm(query, query_norm, 0), before_norm(summed(key), key_norm, heads), summed(value)},
      1);
}

}  // namespace rankherd
