#include "worker/ops/kernel_trials.h"

#include <ATen/CPUGeneratorImpl.h>

#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "worker/ops/delta_step.h"
#include "worker/ops/dispatch.h"
#include "worker/ops/norm.h"
#include "worker/ops/paged_attention.h"
#include "worker/ops/rows.h"
#include "worker/ops/sampling.h"
#include "worker/ops/softmax.h"

namespace rankherd {
namespace {

class TrialMaker {
 public:
  TrialMaker(at::TensorOptions options, const TrialSizes& sizes)
      : options_(options), sizes_(sizes) {
    AddPointwise();
    AddHeads("RoPE", sizes.head_dim, /*offset=*/0);
    AddHeads("partial RoPE", sizes.head_dim / 4 * 2, /*offset=*/1);
    AddPasses();
    AddPages();
    AddVocabulary();
    AddDeltaStep();
  }

  std::vector<KernelTrial> trials;

 private:
  // Large tensors repeat a block of values, since the host would take seconds to draw them all.
  at::Tensor Random(at::IntArrayRef shape, std::optional<at::ScalarType> type = {}) {
    const int64_t count = c10::multiply_integers(shape);
    const int64_t block = std::min<int64_t>(count, 1'000'003);
    const at::Tensor drawn = at::randn({block}, dice_).to(type.value_or(dtype()));
    const at::Tensor moved = drawn.to(options_.device());
    return (block == count ? moved : moved.repeat(count / block + 1).narrow(0, 0, count))
        .view(shape);
  }
  at::ScalarType dtype() const { return options_.dtype().toScalarType(); }
  at::Tensor Shuffled(int64_t count) { return at::randperm(count, dice_).to(options_.device()); }
  at::Tensor RandomHeads(int64_t rows, int64_t heads) {
    return Random({rows, heads, sizes_.head_dim});
  }
  CachedLayer RandomCache(int64_t slots) {
    return {Random({sizes_.kv_heads, slots, sizes_.head_dim}),
            Random({sizes_.kv_heads, slots, sizes_.head_dim})};
  }
  void Add(std::string name, std::function<std::vector<at::Tensor>()> run) {
    trials.push_back({std::move(name), std::move(run)});
  }

  void AddPointwise() {
    const at::Tensor x = Random({sizes_.tokens, sizes_.hidden});
    const at::Tensor other = Random(x.sizes());
    const at::Tensor weight = Random({sizes_.hidden});
    Add("add and norm", [=] {
      const auto [sum, normed] = AddAndNorm({x, other}, weight, {1e-6, /*offset=*/1});
      return std::vector{sum, normed.value};
    });
    Add("norm backward", [=] {
      const at::Tensor of_weight = at::zeros_like(weight, at::kFloat);
      return std::vector{NormGradient(x, weight, {1e-6, /*offset=*/1}, other, of_weight, x),
                         of_weight};
    });
    Add("sums of columns", [terms = Random({32 * sizes_.tokens, 40})] {
      const at::Tensor sum = at::ones({terms.size(1)}, terms.options().dtype(at::kFloat));
      AddColumnSums(sum, terms);
      return std::vector{sum};
    });
    const at::Tensor gate_up = Random({sizes_.tokens, 2 * sizes_.intermediate});
    const at::Tensor gradient = Random({sizes_.tokens, sizes_.intermediate});
    Add("SwiGLU", [=] { return std::vector{Swiglu(gate_up).value}; });
    Add("GeGLU", [=] { return std::vector{Geglu(gate_up).value}; });
    for (const bool is_gelu : {false, true}) {
      Add(is_gelu ? "GeGLU backward" : "SwiGLU backward",
          [=] { return std::vector{GluGradient(gate_up, gradient, is_gelu)}; });
    }
  }

  void AddHeads(const std::string& rope, int64_t rotated, float offset) {
    const int64_t tokens = sizes_.tokens;
    const at::Tensor angles = Random({2, tokens, 1, rotated / 2});
    const ProjectedHeads heads = {
        RandomHeads(tokens, sizes_.heads + 2 * sizes_.kv_heads),
        sizes_.kv_heads,
        {at::cat({angles[0], angles[0]}, 2), at::cat({-angles[1], angles[1]}, 2)},
        Random({sizes_.head_dim}).detach().requires_grad_(),
        Random({sizes_.head_dim}).detach().requires_grad_(),
        {1e-6, offset}};
    const at::Tensor slots = Shuffled(tokens);
    Add("QK norm, " + rope + " and KV store", [=, like = RandomCache(tokens).keys] {
      const CachedLayer cache = {at::zeros_like(like), at::zeros_like(like)};
      const auto [query, pairs] = heads.RotateAndStore(cache, slots);
      return std::vector{query, pairs, cache.keys, cache.values};
    });
    const at::Tensor given = RandomHeads(tokens, 3 * sizes_.heads);
    Add("QK norm and " + rope + " backward", [=] {
      for (const at::Tensor& weight : {heads.query_norm, heads.key_norm})
        weight.mutable_grad() = at::zeros_like(weight, at::kFloat);
      const std::vector<at::Tensor> parts = given.chunk(3, 1);
      // The norms' gradients inherit the roundings of ATen's steps, and are compared as those are.
      return std::vector{heads.Backward({parts[0], parts[1], parts[2]}),
                         heads.query_norm.grad().to(given.scalar_type()),
                         heads.key_norm.grad().to(given.scalar_type())};
    });
  }

  void AddPasses() {
    const int64_t some = sizes_.tokens - sizes_.tokens / 4;
    const at::Tensor rows = Shuffled(sizes_.tokens).narrow(0, 0, some);
    const auto attended = [&](int64_t count) {
      return AttentionOutput{RandomHeads(count, sizes_.heads),
                             Random({sizes_.heads, count}, at::kFloat).t()};
    };
    const AttentionOutput all = attended(sizes_.tokens);
    const AttentionOutput more = attended(some);
    const at::Tensor keys = RandomHeads(sizes_.tokens, sizes_.kv_heads);
    Add("gather of rows", [=, group = sizes_.heads / sizes_.kv_heads] {
      return GatherRows({{all.output, rows}, {all.lse, rows}, {keys, {}, group}});
    });
    Add("scatter of rows", [=] {
      const at::Tensor sum = all.output.clone();
      AddToRows({{sum, rows, more.output}});
      return std::vector{sum};
    });
    Add("merge of attention passes", [=] {
      const AttentionOutput merged = {all.output.clone(), all.lse.clone()};
      MergeAttention(merged, rows, more);
      return std::vector{merged.output, merged.lse};
    });
  }

  void AddPages() {
    const int64_t rows = sizes_.logit_rows;
    const int64_t pages = rows * sizes_.pages_per_row;
    const PageTable table = {
        Shuffled(pages).to(at::kInt).view({rows, -1}),
        at::randint(1, sizes_.page_tokens + 1, {rows, sizes_.pages_per_row}, dice_, at::kInt)
            .to(options_.device())};
    const PagedAttention attention(table, sizes_.page_tokens, sizes_.heads / sizes_.kv_heads,
                                   /*window=*/sizes_.page_tokens * (sizes_.pages_per_row - 2));
    const at::Tensor ones = at::ones({rows, 1, sizes_.head_dim}, options_);
    const ProjectedHeads heads = {
        RandomHeads(rows, sizes_.heads + 2 * sizes_.kv_heads), sizes_.kv_heads, {ones, ones * 0}};
    // The new keys and values go to slots that no row reads.
    const at::Tensor slots = Shuffled(rows) + pages * sizes_.page_tokens;
    Add("paged attention", [=, cache = RandomCache(pages * sizes_.page_tokens + rows)] {
      return std::vector{attention.StoreAndAttend(heads, cache, slots)};
    });
  }

  void AddVocabulary() {
    const int64_t rows = sizes_.logit_rows;
    const at::Tensor logits = Random({rows, sizes_.vocabulary}, at::kFloat) * 4;
    const at::Tensor targets = Shuffled(rows);
    const at::Tensor factors = Random({rows, 3}, at::kFloat);
    Add("log-prob and entropy",
        [=] { return SummarizeSoftmax(logits, targets, /*with_entropy=*/true).unbind(1); });
    Add("gradient of the logits",
        [=, type = dtype(), summary = Random({rows, kSummaryColumns}, at::kFloat) + 8] {
          return std::vector{SoftmaxGradient(logits.clone(), targets, summary, factors, type)};
        });
    const std::vector<DrawSettings> kinds = {{.temperature = 0.7, .uniform = 0.3},
                                             {.top_k = 1},
                                             {.top_k = 20, .top_p = 0.8, .uniform = 0.9},
                                             {.min_p = 0.05, .uniform = 0.6}};
    for (const bool filters : {false, true}) {
      std::vector<DrawSettings> each(rows);
      for (int64_t row = 0; row < rows; ++row) each[row] = kinds[filters ? row % kinds.size() : 0];
      Add(filters ? "sampling with filters" : "sampling",
          [=, settings = ToSettingsTensor(each).to(options_.device())] {
            return SampleTokens(logits.clone(), settings).unbind(1);
          });
    }
  }

  void AddDeltaStep() {
    const int64_t rows = sizes_.logit_rows;
    const int64_t heads = sizes_.kv_heads;
    const int64_t dim = sizes_.head_dim;
    const auto random = [&](at::IntArrayRef shape) { return Random(shape, at::kFloat); };
    const DeltaTerms terms = {random({rows, 1, heads, dim}), random({rows, 1, heads, dim}),
                              random({rows, 1, heads, 2, dim}), random({rows, 1, heads, 2}),
                              random({rows, 1, heads, 2})};
    Add("gated delta step",
        [=, states = random({2 * heads, rows, dim, dim}), slots = Shuffled(rows)] {
          const at::Tensor updated = states.clone();
          return std::vector{StepMatrices(terms, updated, slots), updated};
        });
  }

  const at::TensorOptions options_;
  const TrialSizes sizes_;
  at::Generator dice_ = at::detail::createCPUGenerator(/*seed_val=*/1);
};

// Small results are compared on the host, which spares the GPU the loading of further kernels.
absl::Status CompareResults(const at::Tensor& found, const at::Tensor& truth) {
  const at::TensorOptions where =
      at::TensorOptions(found.numel() < 1 << 20 ? at::kCPU : found.device()).dtype(at::kFloat);
  const at::Tensor expected = truth.to(where);
  const auto error = (found.to(where) - expected).abs().max().item<double>();
  const auto largest = expected.abs().max().item<double>();
  if (error <= largest * (found.scalar_type() == at::kBFloat16 ? 0x1p-5 : 0x1p-16))
    return absl::OkStatus();
  return absl::DataLossError(
      absl::StrCat("differs from ATen by ", error, ", in values of up to ", largest));
}

}  // namespace

std::vector<KernelTrial> KernelTrials(at::TensorOptions options, const TrialSizes& sizes) {
  return TrialMaker(options, sizes).trials;
}

absl::Status CompareWithAten(const KernelTrial& trial) {
  const gpu::Launcher* kernels = std::exchange(ThisProcessor().gpu_kernels, nullptr);
  absl::Cleanup use_kernels = [kernels] { ThisProcessor().gpu_kernels = kernels; };
  const std::vector<at::Tensor> truth = trial.run();
  std::move(use_kernels).Invoke();
  absl::Status status;
  try {
    const std::vector<at::Tensor> found = trial.run();
    for (size_t i = 0; i < found.size(); ++i) status.Update(CompareResults(found[i], truth[i]));
  } catch (const c10::Error& error) {
    status = absl::InternalError(absl::StrCat("failed: ", error.what_without_backtrace()));
  }
  if (status.ok()) return status;
  return {status.code(), absl::StrCat("the kernel for ", trial.name, " ", status.message())};
}

}  // namespace rankherd
