#include "worker/parallel/gradient_sum.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "batch/work_sizes.h"

namespace rankherd {

GradientSum::GradientSum(const ModelConfig& config, DeviceMesh mesh)
    : mesh_(std::move(mesh)),
      kept_(Weights::Zeros(WeightLayout(config, Partition::OfGradients(mesh_.shape), mesh_.rank),
                           at::TensorOptions(mesh_.device).dtype(at::kFloat))),
      sum_(kept_.ViewAs(Partition::OfOptimizer(mesh_.shape))),
      open_(kept_.blocks.size()),
      copied_(kept_.blocks.size()) {
  const WeightLayout& layout = *sum_.layout;
  for (const Slice& slice : layout.HeldSlices()) {
    if (layout.tensors[slice.tensor].copies > 1) copied_[slice.buffer].push_back(slice);
  }
}

void GradientSum::Reset(int micro_batches) {
  if (std::exchange(released_, false)) std::ranges::for_each(kept_.blocks, AllocateStorage);
  at::_foreach_zero_(kept_.blocks);
  closings_left_.assign(open_.size(), micro_batches);
}

// The coming reductions add up what all ranks hold. So each element of the finished sum stays on
// one rank, and every other copy of it is zeroed. That takes no extra memory.
void GradientSum::Resume(int micro_batches) {
  const WeightLayout& layout = *sum_.layout;
  for (size_t block = 0; block < kept_.blocks.size(); ++block) {
    if (!layout.Holds(block)) continue;
    const at::Tensor& kept = kept_.blocks[block];
    const bool is_replica =
        !layout.Divides(block) && mesh_.ReplicasOf(layout.blocks[block]).rank() > 0;
    if (is_replica || layout.IsTiedCopy(block)) {
      kept.zero_();
    } else if (layout.Divides(block) && KeepsWhole(block)) {
      kept.slice(0, 0, layout.HeldOffset(block)).zero_();
      kept.slice(0, layout.HeldOffset(block) + layout.HeldElements(block)).zero_();
    }
    for (const Slice& slice : copied_[block]) {
      if (mesh_.WaysOf(layout.blocks[block]).rank() % layout.tensors[slice.tensor].copies > 0)
        ViewOf(sum_.blocks, slice).zero_();
    }
  }
  closings_left_.assign(open_.size(), micro_batches);
}

void GradientSum::Release() {
  std::ranges::for_each(kept_.blocks, FreeStorage);
  released_ = true;
}

const at::Tensor& GradientSum::Open(size_t block) {
  if (KeepsWhole(block)) return kept_.blocks[block];
  if (!open_[block].defined())
    open_[block] = at::zeros({sum_.layout->blocks[block].elements}, sum_.options());
  return open_[block];
}

void GradientSum::Close(size_t block) {
  --closings_left_[block];
  if (KeepsWhole(block) && closings_left_[block] > 0) return;
  const BlockLayout& layout = sum_.layout->blocks[block];
  const ProcessGroup& replicas = mesh_.ReplicasOf(layout);
  const std::string label = layout.name + ".grad";
  if (!sum_.layout->Divides(block)) {
    reducing_.push_back({block, {}, replicas.StartAllReduce(Open(block), label)});
    return;
  }
  const auto has_shard = [](const Reducing& reduction) { return reduction.shard.defined(); };
  while (std::ranges::count_if(reducing_, has_shard) == kReductionsInFlight) AwaitOldest();
  const at::Tensor shard = at::empty_like(sum_.blocks[block]);
  reducing_.push_back({block, shard, replicas.StartReduceScatter(shard, Open(block), label)});
  open_[block].reset();
}

void GradientSum::AwaitOldest() {
  auto& [block, shard, done] = reducing_.front();
  done.Wait();
  if (!KeepsWhole(block)) {
    sum_.blocks[block].add_(shard);
  } else if (shard.defined()) {
    sum_.blocks[block].copy_(shard);
  }
  reducing_.pop_front();
}

void GradientSum::Finish() {
  while (!reducing_.empty()) AwaitOldest();
  // Replicated weights are summed last, so that all copies get the same bits and never drift apart.
  for (size_t block = 0; block < copied_.size(); ++block) SumCopies(block);
  SumTiedEmbedding();
}

void GradientSum::SumTiedEmbedding() const {
  const WeightLayout& layout = *sum_.layout;
  const int last = mesh_.shape.pp - 1;
  if (!layout.config.tied_embeddings || last == 0 || layout.blocks[layout.embedding_block].frozen)
    return;
  const at::Tensor& own = sum_.blocks[layout.embedding_block];
  if (layout.stage() == 0) {
    mesh_.pipeline.Send(own, last, "embedding.grad");
    mesh_.pipeline.Receive(own, last, "embedding.tied.grad");
  } else if (layout.stage() == last) {
    const at::Tensor other = at::empty_like(own);
    mesh_.pipeline.Receive(other, 0, "embedding.grad");
    mesh_.pipeline.Send(own.add_(other), 0, "embedding.tied.grad");
  }
}

void GradientSum::SumCopies(size_t block) const {
  if (copied_[block].empty()) return;
  const ProcessGroup& ways = mesh_.WaysOf(sum_.layout->blocks[block]);
  // With GQA, some ranks may share one KV head while other ranks share another. So each distinct
  // part gets its own row in the table that is all-reduced.
  std::vector<int64_t> own_rows;
  int64_t elements = 0;
  for (const Slice& slice : copied_[block]) {
    const int copies = sum_.layout->tensors[slice.tensor].copies;
    own_rows.push_back(elements + ways.rank() / copies * slice.box.elements());
    elements += ways.size() / copies * slice.box.elements();
  }
  const at::Tensor table = at::zeros({elements}, sum_.options());
  const auto row = [&](size_t i) {
    const Box& box = copied_[block][i].box;
    return table.narrow(0, own_rows[i], box.elements()).view({box.rows, box.columns});
  };
  for (size_t i = 0; i < own_rows.size(); ++i) row(i).copy_(ViewOf(sum_.blocks, copied_[block][i]));
  ways.AllReduce(table, sum_.layout->blocks[block].name + ".shared.grad");
  for (size_t i = 0; i < own_rows.size(); ++i) ViewOf(sum_.blocks, copied_[block][i]).copy_(row(i));
}

double GradientSum::Norm() const {
  // One fp32 sum over millions of squares would lose precision, so only short rows are summed in
  // fp32, and their totals are added in double.
  const auto squares = [](const at::Tensor& rows) {
    return at::linalg_vector_norm(rows, 2, 1).to(at::kDouble).square().sum();
  };
  const at::Tensor total = at::zeros({1}, sum_.options().dtype(at::kDouble));
  const WeightLayout& layout = *sum_.layout;
  for (size_t block = 0; block < layout.blocks.size(); ++block) {
    if (!layout.Holds(block) || layout.IsTiedCopy(block)) continue;
    const double share = layout.Divides(block) ? 1 : 1.0 / layout.blocks[block].replicas;
    total.add_(squares(sum_.blocks[block].view({-1, kAlignment})), share);
    for (const Slice& slice : copied_[block]) {
      total.sub_(squares(ViewOf(sum_.blocks, slice)),
                 share * (1 - 1.0 / layout.tensors[slice.tensor].copies));
    }
  }
  mesh_.all.AllReduce(total, "grad_norm");
  mesh_.all.Settle();
  return std::sqrt(total.item<double>());
}

}  // namespace rankherd
