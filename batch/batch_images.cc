#include "batch/batch_images.h"

#include <algorithm>
#include <functional>
#include <numeric>

namespace rankherd {

void AddImage(const PromptImage& image, int number, int prompt_start, Images& images) {
  wire::Image& added = *images.Add();
  added.set_start(prompt_start + image.start);
  added.set_rows(image.rows);
  added.set_columns(image.columns);
  added.set_number(number);
}

void AssignMropePositions(wire::MicroBatch& batch) {
  if (batch.images().empty()) return;
  const int tokens = batch.tokens_size();
  batch.set_coordinates(3);
  while (batch.positions_size() < 3 * tokens) batch.add_positions(0);
  const auto place = [&](int token, int position, int row, int column, int number) {
    batch.set_positions(token, position);
    batch.set_positions(tokens + token, position + row);
    batch.set_positions(2 * tokens + token, position + column);
    batch.add_image_tokens(number);
  };

  auto image = batch.images().begin();
  int token = 0;
  int numbered = 0;
  std::vector<int> next_positions(batch.segment_lengths_size());
  for (int segment = 0; segment < batch.segment_lengths_size(); ++segment) {
    int& position = next_positions[segment];
    if (const int parent = batch.segment_parents(segment); parent >= 0)
      position = next_positions[parent];
    for (const int end = token + batch.segment_lengths(segment); token < end;) {
      if (image == batch.images().end() || image->start() != token) {
        place(token++, position++, 0, 0, 0);
        continue;
      }
      for (int i = 0; i < TokensOf(*image); ++i)
        place(token++, position, i / image->columns(), i % image->columns(), ++numbered);
      position += std::max(image->rows(), image->columns());
      ++image;
    }
  }
}

std::array<int64_t, 3> MropePositionAt(int64_t index, const Images& images) {
  int64_t position = index;
  for (const wire::Image& image : images) {
    const int64_t offset = index - image.start();
    if (offset < 0) break;
    if (offset < TokensOf(image)) {
      position -= offset;
      return {position, position + offset / image.columns(), position + offset % image.columns()};
    }
    position -= TokensOf(image) - std::max(image.rows(), image.columns());
  }
  return {position, position, position};
}

absl::Status CheckImagePlaces(const Images& images, int64_t tokens) {
  int64_t free = 0;
  for (const wire::Image& image : images) {
    const int64_t end = image.start() + int64_t{image.rows()} * image.columns();
    if (image.rows() < 1 || image.columns() < 1 || image.start() < free || end > tokens)
      return absl::OutOfRangeError("images overlap, or do not fit their tokens");
    free = end;
  }
  return absl::OkStatus();
}

std::vector<int> ImagesOfRank(const Images& images, const Mesh& mesh, int rank) {
  std::vector<int> own;
  if (mesh.stage(rank) > 0) return own;
  std::vector<int> by_size(images.size());
  std::iota(by_size.begin(), by_size.end(), 0);
  std::ranges::stable_sort(by_size, std::greater(), [&](int i) { return TokensOf(images[i]); });
  std::vector<int64_t> loads(int64_t{mesh.cp} * mesh.tp);
  for (const int index : by_size) {
    const auto lightest = std::ranges::min_element(loads);
    *lightest += TokensOf(images[index]);
    if (lightest - loads.begin() == rank % std::ssize(loads)) own.push_back(index);
  }
  std::ranges::sort(own);
  return own;
}

}  // namespace rankherd
