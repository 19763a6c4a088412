#include "worker/ops/delta_scan.h"

#include <c10/core/GradMode.h>
#include <torch/csrc/autograd/autograd.h>

#include <algorithm>
#include <cmath>

#include "batch/work_sizes.h"
#include "rankherd/progress.h"
#include "worker/ops/pullback.h"
#include "worker/ops/to_tensor.h"

namespace rankherd {
namespace {

// A factor below e^-40 vanishes in any sum. It is set to 0, because products of such factors would
// be subnormal, which is very slow on some CPUs.
at::Tensor ExpOfDecay(const at::Tensor& log) { return at::threshold(log, -40, -INFINITY).exp(); }

// Returns the inverse of the identity plus the strictly lower triangle of `lower`. It doubles the
// size of the inverted diagonal blocks in each round, which is as stable as forward substitution.
at::Tensor InverseOfUnitLower(const at::Tensor& lower, at::TensorList quarters) {
  const at::Tensor given = Detached(lower);
  at::Tensor inverse = at::eye(given.size(2), given.options()) - given * quarters[0];
  for (const at::Tensor& quarter : quarters.slice(1))
    inverse = at::baddbmm(inverse, inverse.bmm(given * quarter), inverse, 1, -1);
  return WithPullback(inverse, {lower}, [inverse](const at::Tensor& gradient) {
    return std::vector{inverse.mT().bmm(gradient).bmm(inverse.mT()).tril_(-1).neg_()};
  });
}

// Chunks has what each chunk contributes whatever the state S is with which it starts. Its tensors
// have one matrix for each chunk and value head. The chunk's tokens write
//
//   changes = values - keys * S
//
// Their outputs are queries * S + scores * changes, and the next state is decay * S +
// transpose(late_keys) * changes.
struct Chunks {
  Chunks(const DeltaTerms& terms, const at::Tensor& is_token, at::TensorList quarters) {
    // These are [chunks, heads, group or 1, tokens, ...]. Padding neither decays nor writes.
    const at::Tensor query = terms.query.transpose(1, 2).unsqueeze(2).contiguous();
    const at::Tensor key = terms.key.transpose(1, 2).unsqueeze(2).contiguous();
    const at::Tensor value = terms.value.permute({0, 2, 3, 1, 4});
    const at::Tensor beta = (terms.beta * is_token).permute({0, 2, 3, 1}).unsqueeze(4);
    const at::Tensor log =
        (terms.log_decay * is_token).permute({0, 2, 3, 1}).cumsum(3).unsqueeze(4);
    const at::Tensor last = log.slice(3, -1);
    const at::Tensor from_start = ExpOfDecay(log);
    const at::Tensor between = ExpOfDecay((log - log.mT()).tril()).tril();

    const auto batched = [](const at::Tensor& x) { return x.flatten(0, 2); };
    const at::Tensor solver =
        InverseOfUnitLower(batched(key.matmul(key.mT()) * between * beta), quarters);
    values = (solver * batched(beta.mT())).bmm(batched(value));
    keys = solver.bmm(batched(key * (beta * from_start)));
    queries = batched(query * from_start);
    scores = batched(query.matmul(key.mT()) * between);
    late_keys = batched(key * ExpOfDecay(last - log));
    decay = batched(ExpOfDecay(last));
  }

  at::Tensor values;
  at::Tensor keys;
  at::Tensor queries;
  at::Tensor scores;
  at::Tensor late_keys;
  at::Tensor decay;
};

// Stepper passes states through the chunks, one step after another.
class Stepper {
 public:
  // `sizes` has the number of matrices in each step.
  Stepper(const Chunks& chunks, at::IntArrayRef sizes)
      : scores_(chunks.scores),
        values_(chunks.values.split_with_sizes(sizes)),
        keys_(chunks.keys.split_with_sizes(sizes)),
        queries_(chunks.queries.split_with_sizes(sizes)),
        late_keys_(chunks.late_keys.split_with_sizes(sizes)),
        decays_(chunks.decay.split_with_sizes(sizes)) {}

  // Runs the next `steps` steps, and returns the final states if `are_needed`. Undefined states are
  // zero.
  at::Tensor Run(at::Tensor states, int64_t steps, bool are_needed) {
    std::vector<at::Tensor> finished;
    for (; steps > 0; --steps) {
      ReportProgress();
      const size_t step = changes_.size();
      const int64_t going_on = values_[step].size(0);
      if (states.defined() && going_on < states.size(0)) {
        const auto parts = states.split_with_sizes({going_on, states.size(0) - going_on});
        states = parts[0];
        if (are_needed) finished.push_back(parts[1]);
      }
      const bool is_zero = !states.defined();
      changes_.push_back(is_zero ? values_[step]
                                 : at::baddbmm(values_[step], keys_[step], states, 1, -1));
      recalled_.push_back(is_zero ? at::zeros_like(values_[step]) : queries_[step].bmm(states));
      if (steps == 1 && !are_needed) return {};
      const at::Tensor written = late_keys_[step].mT().bmm(changes_.back());
      states = is_zero ? written : at::addcmul(written, states, decays_[step]);
    }
    finished.push_back(states);
    std::ranges::reverse(finished);
    return at::cat(finished);
  }

  at::Tensor Outputs() const { return at::baddbmm(at::cat(recalled_), scores_, at::cat(changes_)); }

 private:
  const at::Tensor scores_;
  const std::vector<at::Tensor> values_;
  const std::vector<at::Tensor> keys_;
  const std::vector<at::Tensor> queries_;
  const std::vector<at::Tensor> late_keys_;
  const std::vector<at::Tensor> decays_;
  std::vector<at::Tensor> changes_;
  std::vector<at::Tensor> recalled_;
};

at::Tensor EmptyOutputOf(const DeltaInputs& inputs) {
  return inputs.tokens.new_empty(
      {inputs.tokens.size(0), inputs.heads(), inputs.spec->group() * inputs.spec->value_dim});
}

}  // namespace

DeltaScan::DeltaScan(const ScanPlan& plan, at::Device device)
    : history_(plan.history),
      rows_(ToIndex(plan.rows, device)),
      is_token_(at::tensor(plan.is_token)
                    .to(device, /*non_blocking=*/true)
                    .view({-1, plan.chunk_tokens, 1, 1})),
      places_(ToIndex(plan.places, device)),
      last_rows_(ToIndex(plan.last_rows, device)) {
  for (const auto& [sources, steps] : plan.waves)
    waves_.push_back({ToIndex(sources, device), steps});
  const at::Tensor column = at::arange(plan.chunk_tokens);
  for (int64_t half = 1; half < plan.chunk_tokens; half *= 2) {
    const at::Tensor across = column.floor_divide(half);
    const at::Tensor mask = across.unsqueeze(1).eq(across + 1) & across.remainder(2).eq(0);
    quarters_.push_back(mask.to(at::kFloat).to(device, /*non_blocking=*/true));
  }
}

DeltaScan::Scanned DeltaScan::Scan(const DeltaInputs& inputs, const at::Tensor& states) const {
  const int64_t count = is_token_.size(0);
  const int64_t heads = inputs.heads() * inputs.spec->group();
  const at::Tensor windows = inputs.tokens.index_select(0, rows_).unflatten(0, {count, -1});
  std::vector<int64_t> sizes;
  for (const Wave& wave : waves_) {
    for (const int64_t chunks : wave.steps) sizes.push_back(chunks * heads);
  }
  Stepper stepper(Chunks(TermsOf(inputs, windows), is_token_, quarters_), sizes);

  const auto run = [&](const Wave& wave, const at::Tensor& sources, bool are_needed) {
    const at::Tensor start =
        sources.defined() ? sources.index_select(0, wave.sources).flatten(0, 1) : sources;
    const at::Tensor last = stepper.Run(start, std::ssize(wave.steps), are_needed);
    return are_needed ? last.unflatten(0, {-1, heads}) : last;
  };
  const at::Tensor last = run(waves_.front(), states, states.defined() || waves_.size() > 1);
  if (waves_.size() > 1) run(waves_.back(), last, /*are_needed=*/false);
  const at::Tensor by_place =
      stepper.Outputs().unflatten(0, {count, heads}).transpose(1, 2).flatten(0, 1);
  return {by_place.index_select(0, places_).reshape({places_.size(0), inputs.heads(), -1}), last};
}

at::Tensor DeltaScan::FromZeros(DeltaInputs inputs) const {
  const int64_t rows = waves_.front().sources.size(0) * history_;
  inputs.tokens = at::cat(
      {inputs.tokens, inputs.tokens.new_zeros({rows, inputs.heads(), inputs.tokens.size(2)})});
  return Scan(inputs, /*states=*/{}).output;
}

std::vector<int64_t> DeltaScan::HeadBounds(const DeltaInputs& inputs) const {
  const int64_t at_once =
      ScanHeadsAtOnce(rows_.is_cuda(), is_token_.numel() * inputs.spec->head_width());
  std::vector<int64_t> bounds;
  for (int64_t head = 0; head < inputs.heads(); head += at_once) bounds.push_back(head);
  bounds.push_back(inputs.heads());
  return bounds;
}

at::Tensor DeltaScan::operator()(const DeltaInputs& inputs) const {
  const DeltaInputs kept = {inputs.spec, Detached(inputs.tokens), Detached(inputs.convolution),
                            Detached(inputs.decay)};
  const std::vector<int64_t> bounds = HeadBounds(kept);
  const at::Tensor output = EmptyOutputOf(kept);
  for (size_t i = 1; i < bounds.size(); ++i)
    output.slice(1, bounds[i - 1], bounds[i])
        .copy_(FromZeros(kept.Heads(bounds[i - 1], bounds[i])));

  const auto pullback = [this, kept, bounds](const at::Tensor& gradient) {
    std::vector found = {at::empty_like(kept.tokens), at::empty_like(kept.convolution),
                         at::empty_like(kept.decay)};
    for (size_t i = 1; i < bounds.size(); ++i) {
      const auto own = [&](const at::Tensor& x) { return x.slice(1, bounds[i - 1], bounds[i]); };
      const auto leaf = [&](const at::Tensor& x) {
        return own(x).to(at::kFloat).detach().requires_grad_();
      };
      const std::vector leaves = {leaf(kept.tokens), leaf(kept.convolution), leaf(kept.decay)};
      const c10::AutoGradMode with_autograd(true);
      const std::vector<at::Tensor> parts =
          torch::autograd::grad({FromZeros({kept.spec, leaves[0], leaves[1], leaves[2]})}, leaves,
                                {own(gradient).to(at::kFloat)});
      for (size_t input = 0; input < found.size(); ++input) own(found[input]).copy_(parts[input]);
    }
    return found;
  };
  return WithPullback(output, {inputs.tokens, inputs.convolution, inputs.decay}, pullback);
}

at::Tensor DeltaScan::Continue(const DeltaInputs& inputs, const CachedState& cache,
                               const at::Tensor& slots) const {
  DeltaInputs whole = inputs;
  whole.tokens = at::cat({inputs.tokens, cache.history.index_select(0, slots).flatten(0, 1)});
  const at::Tensor sorted_slots = slots.index_select(0, waves_.front().sources);
  cache.history.index_copy_(0, sorted_slots,
                            whole.tokens.index_select(0, last_rows_).unflatten(0, {-1, history_}));

  at::Tensor output = EmptyOutputOf(inputs);
  const int64_t group = inputs.spec->group();
  const std::vector<int64_t> bounds = HeadBounds(inputs);
  for (size_t i = 1; i < bounds.size(); ++i) {
    const at::Tensor matrices = cache.matrices.slice(0, group * bounds[i - 1], group * bounds[i]);
    const Scanned scanned = Scan(whole.Heads(bounds[i - 1], bounds[i]),
                                 matrices.index_select(1, slots).transpose(0, 1));
    output.slice(1, bounds[i - 1], bounds[i]).copy_(scanned.output);
    matrices.index_copy_(1, sorted_slots, scanned.states.transpose(0, 1));
  }
  return output;
}

}  // namespace rankherd
