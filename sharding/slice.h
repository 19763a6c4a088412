// This file describes the part of a tensor that a rank holds, and does arithmetic on such parts.
//
// Loading, weight sync and export all come down to intersecting slices. Every tensor is treated as
// a matrix, and a vector is a matrix with one column.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace rankherd {

// A Box is a rectangle of a tensor, in the coordinates of the whole, unsharded tensor.
struct Box {
  auto operator<=>(const Box&) const = default;
  int64_t elements() const { return rows * columns; }

  int64_t row = 0;
  int64_t rows = 0;
  int64_t column = 0;
  int64_t columns = 0;
};

// Returns the overlap of two boxes, or an empty box if they do not overlap.
Box Intersection(const Box& a, const Box& b);

// A Slice is a box of a tensor, together with its location in one of a rank's flat buffers.
struct Slice {
  // Returns the slice for `part`, which must lie within `box`.
  Slice Narrowed(const Box& part) const;

  // The index of the tensor in WeightLayout::tensors. That list is the same in every layout.
  int tensor = 0;
  Box box = {};
  int buffer = 0;
  // The position in the buffer of the box's first element, and the distance between the starts of
  // its rows. Both are counted in elements.
  int64_t offset = 0;
  int64_t stride = 0;
};

int64_t CountElements(std::span<const Slice> slices);

// Treats the elements of `slices` as one row-major sequence, and returns the slices that cover
// positions [first, end) of that sequence.
std::vector<Slice> ElementRange(std::span<const Slice> slices, int64_t first, int64_t end);

// Splits `slices` into parts of at most `most` elements each.
std::vector<Slice> InParts(std::span<const Slice> slices, int64_t most);

// Returns the parts of `slice` that lie within [first, end) of its buffer, with their offsets
// counted from `first`.
std::vector<Slice> WithinRange(const Slice& slice, int64_t first, int64_t end);

// Returns the boxes of `slices`, laid out back to back in buffer 0.
std::vector<Slice> Packed(std::vector<Slice> slices);

}  // namespace rankherd
