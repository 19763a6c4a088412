#include "worker/executor/image_features.h"

#include <algorithm>
#include <vector>

#include "worker/ops/to_tensor.h"

namespace rankherd {

ImageFeatures::ImageFeatures(const Weights& weights, const DeviceMesh& mesh,
                             const wire::MicroBatch& batch, const wire::MicroBatch& share)
    : layout_(*weights.layout), mesh_(mesh) {
  const std::optional<VisionConfig>& vision = layout_.config.vision;
  TORCH_CHECK(vision || batch.images().empty(), "a micro-batch has images, and the model no tower");
  if (!vision) return;

  const std::vector<int> own = ImagesOfRank(batch.images(), mesh.shape, mesh.rank);
  std::vector<const wire::Image*> images;
  std::vector<int64_t> encoded;
  for (int index = 0; index < batch.images_size(); ++index) {
    const int64_t first = image_tokens_;
    image_tokens_ += TokensOf(batch.images(index));
    if (!std::ranges::binary_search(own, index)) continue;
    images.push_back(&batch.images(index));
    for (int64_t row = first; row < image_tokens_; ++row) encoded.push_back(row);
  }
  if (!images.empty()) {
    encoded_rows_ =
        ToIndex(encoded, mesh.device)
            .index_select(0, tower_.emplace(*vision, images, weights.options()).token_order());
  }

  const int rows = share.image_tokens_size() / (mesh.shape.sp ? mesh.shape.tp : 1);
  const int first = mesh.shape.sp ? mesh.tensor.rank() * rows : 0;
  std::vector<int64_t> in_hidden;
  std::vector<int64_t> in_table;
  for (int row = 0; row < rows; ++row) {
    if (share.image_tokens(first + row) == 0) continue;
    in_hidden.push_back(row);
    in_table.push_back(share.image_tokens(first + row) - 1);
  }
  hidden_rows_ = ToIndex(in_hidden, mesh.device);
  table_rows_ = ToIndex(in_table, mesh.device);
  if (NeededFrom(layout_.stage()) || layout_.stage() == 0) {
    values_ = at::empty({vision->levels(), hidden_rows_.size(0), layout_.config.hidden_size},
                        weights.options());
  }
}

at::Tensor ImageFeatures::RunBlock(size_t block, const BlockParams& params,
                                   const at::Tensor& x) const {
  return tower_ ? tower_->Run(layout_.blocks[block], params, x) : at::Tensor();
}

at::Tensor ImageFeatures::NewTable() const {
  return values_.new_zeros({values_.size(0), image_tokens_, values_.size(2)});
}

void ImageFeatures::Encode(const Pixels& pixels, Step forward) {
  if (!layout_.config.vision) return;
  const at::Tensor table = NewTable();
  at::Tensor x = tower_ ? tower_->Patches(pixels) : at::Tensor();
  for (size_t block = 0; block < layout_.embedding_block; ++block) {
    const BlockLayout& own = layout_.blocks[block];
    const at::Tensor output = forward(block, x);
    if (own.kind != BlockLayout::Kind::kMerger) {
      x = output;
    } else if (tower_) {
      table[own.index].index_copy_(0, encoded_rows_, output);
    }
  }
  if (image_tokens_ == 0) return;
  for (const ProcessGroup* ranks : {&mesh_.tensor, &mesh_.context})
    ranks->AllReduce(table, "vision.features");
  at::index_select_out(values_, table, 1, table_rows_);
}

void ImageFeatures::EncodeBackward(Step backward) {
  if (!layout_.config.vision || layout_.config.vision->frozen) return;
  const at::Tensor table = NewTable().index_copy_(1, table_rows_, gradient());
  if (image_tokens_ > 0) {
    mesh_.context.AllReduce(table, "vision.features.backward");
    // Without sequence parallelism, each tensor-parallel rank already has the whole gradient.
    if (mesh_.shape.sp) mesh_.tensor.AllReduce(table, "vision.features.backward");
  }
  at::Tensor of_patches;
  for (size_t block = layout_.embedding_block; block-- > 0;) {
    const BlockLayout& own = layout_.blocks[block];
    if (own.kind != BlockLayout::Kind::kMerger || !tower_) {
      of_patches = backward(block, of_patches);
    } else {
      const at::Tensor term = backward(block, table[own.index].index_select(0, encoded_rows_));
      of_patches = of_patches.defined() ? of_patches + term : term;
    }
  }
}

void ImageFeatures::Embed(const at::Tensor& hidden) const {
  if (image_tokens_ > 0) hidden.index_copy_(0, hidden_rows_, values_[0]);
}

at::Tensor ImageFeatures::EmbedBackward(const at::Tensor& hidden_gradient) {
  if (image_tokens_ == 0) return hidden_gradient;
  gradient()[0].copy_(hidden_gradient.index_select(0, hidden_rows_));
  return hidden_gradient.index_fill(0, hidden_rows_, 0);
}

int64_t ImageFeatures::LevelAfter(const BlockLayout& block) const {
  const std::optional<VisionConfig>& vision = layout_.config.vision;
  const bool is_due =
      vision && image_tokens_ > 0 && block.ends_layer && block.index + 1 < vision->levels();
  return is_due ? block.index + 1 : 0;
}

at::Tensor ImageFeatures::AddDeepStack(const BlockLayout& block, const at::Tensor& hidden) const {
  const int64_t level = LevelAfter(block);
  return level == 0 ? hidden : hidden.index_add(0, hidden_rows_, values_[level]);
}

void ImageFeatures::AddDeepStackBackward(const BlockLayout& block,
                                         const at::Tensor& hidden_gradient) {
  if (const int64_t level = LevelAfter(block); level > 0)
    gradient()[level].copy_(hidden_gradient.index_select(0, hidden_rows_));
}

bool ImageFeatures::NeededFrom(int stage) const {
  return std::ranges::any_of(layout_.blocks, [&](const BlockLayout& block) {
    return block.stage >= stage && LevelAfter(block) > 0;
  });
}

const at::Tensor& ImageFeatures::gradient() {
  if (!gradient_.defined()) gradient_ = at::zeros_like(values_);
  return gradient_;
}

}  // namespace rankherd
