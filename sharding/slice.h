// The part of a tensor that a rank holds, and the arithmetic on such parts.
//
// Loading, weight sync and export all come down to intersecting slices. Every tensor counts as a
// matrix; a vector is one column.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace rankherd {

// A rectangle, in the coordinates of the whole tensor.
struct Box {
  auto operator<=>(const Box&) const = default;
  int64_t elements() const { return rows * columns; }

  int64_t row = 0;
  int64_t rows = 0;
  int64_t column = 0;
  int64_t columns = 0;
};

// Empty if they do not meet.
Box Intersection(const Box& a, const Box& b);

// A box of a tensor, and where it lies in one of its holder's flat buffers.
struct Slice {
  // `part` lies within `box`.
  Slice Narrowed(const Box& part) const;

  // An index into the model's list of tensors, which is the same in every layout.
  int tensor = 0;
  Box box = {};
  int buffer = 0;
  // In elements: the box's first, and the distance between its rows.
  int64_t offset = 0;
  int64_t stride = 0;
};

int64_t CountElements(std::span<const Slice> slices);

// Thinks of the slices' elements as one sequence, row by row, and takes [first, end) of it.
std::vector<Slice> Stretch(std::span<const Slice> slices, int64_t first, int64_t end);

// What of `slice` lies within [first, end) of its buffer, with offsets counted from `first`.
std::vector<Slice> WithinRange(const Slice& slice, int64_t first, int64_t end);

// The same boxes, one after the other with no gaps, in buffer 0.
std::vector<Slice> Packed(std::vector<Slice> slices);

}  // namespace rankherd
