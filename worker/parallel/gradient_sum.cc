#include "worker/parallel/gradient_sum.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "plan/work_sizes.h"

namespace rankherd {

GradientSum::GradientSum(const ModelConfig& config, DeviceMesh mesh)
    : mesh_(std::move(mesh)), keeps_whole_(!Partition::OfGradients(mesh_.shape).divided) {
  const Weights kept =
      Weights::Zeros(WeightLayout(config, Partition::OfGradients(mesh_.shape), mesh_.rank),
                     at::TensorOptions(mesh_.device).dtype(at::kFloat));
  sum_ = kept.ViewAs(Partition::OfOptimizer(mesh_.shape));
  whole_ = keeps_whole_ ? kept.blocks : std::vector<at::Tensor>(kept.blocks.size());
  copied_.resize(whole_.size());
  for (const Slice& slice : sum_.layout->HeldSlices()) {
    if (sum_.layout->tensors[slice.tensor].copies > 1) copied_[slice.buffer].push_back(slice);
  }
}

void GradientSum::Reset(int micro_batches) {
  if (std::exchange(released_, false)) std::ranges::for_each(Kept(), GiveMemoryTo);
  at::_foreach_zero_(Kept());
  closings_left_.assign(whole_.size(), micro_batches);
}

void GradientSum::Release() {
  std::ranges::for_each(Kept(), FreeMemoryOf);
  released_ = true;
}

const at::Tensor& GradientSum::Open(size_t block) {
  if (!whole_[block].defined())
    whole_[block] = at::zeros({sum_.layout->blocks[block].elements}, sum_.options());
  return whole_[block];
}

void GradientSum::Close(size_t block) {
  --closings_left_[block];
  if (keeps_whole_ && closings_left_[block] > 0) return;
  const std::string label = sum_.layout->blocks[block].name + ".grad";
  if (!sum_.layout->partition.divided) {
    reducing_.push_back({block, {}, mesh_.replicas.StartAllReduce(whole_[block], label)});
    return;
  }
  if (reducing_.size() == kReductionsInFlight) AwaitOldest();
  const at::Tensor shard = at::empty_like(sum_.blocks[block]);
  reducing_.push_back(
      {block, shard, mesh_.replicas.StartReduceScatter(shard, whole_[block], label)});
  if (!keeps_whole_) whole_[block].reset();
}

void GradientSum::AwaitOldest() {
  auto& [block, shard, done] = reducing_.front();
  done.Wait();
  if (!keeps_whole_) {
    sum_.blocks[block].add_(shard);
  } else if (shard.defined()) {
    sum_.blocks[block].copy_(shard);
  }
  reducing_.pop_front();
}

void GradientSum::Finish() {
  while (!reducing_.empty()) AwaitOldest();
  // Last, so that the copies get the same bits and never drift apart.
  for (size_t block = 0; block < copied_.size(); ++block) SumCopies(block);
}

void GradientSum::SumCopies(size_t block) const {
  if (copied_[block].empty()) return;
  // Ranks may share one KV head while others share another, so each part has a row to itself.
  std::vector<int64_t> own_rows;
  int64_t elements = 0;
  for (const Slice& slice : copied_[block]) {
    const int copies = sum_.layout->tensors[slice.tensor].copies;
    own_rows.push_back(elements + mesh_.tensor.rank() / copies * slice.box.elements());
    elements += mesh_.tensor.size() / copies * slice.box.elements();
  }
  const at::Tensor table = at::zeros({elements}, sum_.options());
  const auto row = [&](size_t i) {
    const Box& box = copied_[block][i].box;
    return table.narrow(0, own_rows[i], box.elements()).view({box.rows, box.columns});
  };
  for (size_t i = 0; i < own_rows.size(); ++i) row(i).copy_(ViewOf(sum_.blocks, copied_[block][i]));
  mesh_.tensor.SumInPlace(table, sum_.layout->blocks[block].name + ".shared.grad");
  for (size_t i = 0; i < own_rows.size(); ++i) ViewOf(sum_.blocks, copied_[block][i]).copy_(row(i));
}

double GradientSum::Norm() const {
  // One fp32 sum over millions of squares would lose digits, so short rows are summed in double.
  const auto squares = [](const at::Tensor& rows) {
    return at::linalg_vector_norm(rows, 2, 1).to(at::kDouble).square().sum();
  };
  const at::Tensor total = at::zeros({1}, sum_.options().dtype(at::kDouble));
  for (size_t block = 0; block < sum_.blocks.size(); ++block) {
    total.add_(squares(sum_.blocks[block].view({-1, kAlignment})));
    for (const Slice& slice : copied_[block]) {
      total.sub_(squares(ViewOf(sum_.blocks, slice)),
                 1 - 1.0 / sum_.layout->tensors[slice.tensor].copies);
    }
  }
  if (!sum_.layout->partition.divided) total.div_(mesh_.replicas.size());
  mesh_.all.SumInPlace(total, "grad_norm");
  mesh_.all.Settle();
  return std::sqrt(total.item<double>());
}

}  // namespace rankherd
