#include "sharding/slice.h"

#include <algorithm>
#include <iterator>

namespace rankherd {

Box Intersection(const Box& a, const Box& b) {
  const int64_t row = std::max(a.row, b.row);
  const int64_t column = std::max(a.column, b.column);
  const int64_t rows = std::min(a.row + a.rows, b.row + b.rows) - row;
  const int64_t columns = std::min(a.column + a.columns, b.column + b.columns) - column;
  return rows > 0 && columns > 0 ? Box{row, rows, column, columns} : Box();
}

Slice Slice::Narrowed(const Box& part) const {
  Slice narrowed = *this;
  narrowed.box = part;
  narrowed.offset += (part.row - box.row) * stride + part.column - box.column;
  return narrowed;
}

int64_t CountElements(std::span<const Slice> slices) {
  int64_t elements = 0;
  for (const Slice& slice : slices) elements += slice.box.elements();
  return elements;
}

std::vector<Slice> ElementRange(std::span<const Slice> slices, int64_t first, int64_t end) {
  std::vector<Slice> parts;
  for (const Slice& slice : slices) {
    const Box& box = slice.box;
    const int64_t stop = std::min(end, box.elements());
    // A range becomes at most three boxes: the end of a row, whole rows, and the start of a row.
    for (int64_t at = std::max<int64_t>(first, 0); at < stop; at += parts.back().box.elements()) {
      const int64_t column = at % box.columns;
      const int64_t columns = std::min(box.columns - column, stop - at);
      const int64_t rows = columns == box.columns ? (stop - at) / columns : 1;
      parts.push_back(
          slice.Narrowed({box.row + at / box.columns, rows, box.column + column, columns}));
    }
    first -= box.elements();
    end -= box.elements();
  }
  return parts;
}

std::vector<Slice> InParts(std::span<const Slice> slices, int64_t most) {
  std::vector<Slice> parts;
  for (const Slice& slice : slices) {
    for (int64_t first = 0; first < slice.box.elements(); first += most)
      std::ranges::copy(ElementRange({&slice, 1}, first, first + most), std::back_inserter(parts));
  }
  return parts;
}

std::vector<Slice> WithinRange(const Slice& slice, int64_t first, int64_t end) {
  const auto elements_before = [&](int64_t offset) {
    const int64_t distance = std::max<int64_t>(offset - slice.offset, 0);
    return distance / slice.stride * slice.box.columns +
           std::min(distance % slice.stride, slice.box.columns);
  };
  std::vector<Slice> parts =
      ElementRange({&slice, 1}, elements_before(first), elements_before(end));
  for (Slice& part : parts) part.offset -= first;
  return parts;
}

std::vector<Slice> Packed(std::vector<Slice> slices) {
  int64_t offset = 0;
  for (Slice& slice : slices) {
    slice = {
        .tensor = slice.tensor, .box = slice.box, .offset = offset, .stride = slice.box.columns};
    offset += slice.box.elements();
  }
  return slices;
}

}  // namespace rankherd
