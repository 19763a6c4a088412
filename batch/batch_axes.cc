#include "batch/batch_axes.h"

#include <cstdint>
#include <vector>

#include "absl/strings/str_cat.h"
#include "google/protobuf/reflection.h"

namespace rankherd {
namespace {

using Field = google::protobuf::FieldDescriptor;

std::vector<const Field*> ArrayFields() {
  std::vector<const Field*> fields;
  const google::protobuf::Descriptor& type = *wire::MicroBatch::descriptor();
  for (int i = 0; i < type.field_count(); ++i) {
    if (type.field(i)->options().HasExtension(wire::shape)) fields.push_back(type.field(i));
  }
  return fields;
}

const wire::Shape& ShapeOf(const Field& field) { return field.options().GetExtension(wire::shape); }

int AxisSize(const wire::MicroBatch& batch, int axis) {
  switch (axis) {
    case wire::TOKEN:
      return batch.tokens_size();
    case wire::SEGMENT:
      return batch.segment_lengths_size();
    case wire::TARGET:
      return batch.target_tokens_size();
    default:
      return batch.coordinates();
  }
}

// Copies the entries at `indices` along the middle axis of a field of shape [outer, size, inner].
template <class Value>
void SelectValues(const Field& field, const wire::MicroBatch& from, int size, int inner,
                  std::span<const int> indices, wire::MicroBatch& to) {
  const google::protobuf::Reflection& reflection = *wire::MicroBatch::GetReflection();
  const auto values = reflection.GetRepeatedFieldRef<Value>(from, &field);
  const auto selected = reflection.GetMutableRepeatedFieldRef<Value>(&to, &field);
  selected.Clear();
  for (int start = 0; start < values.size(); start += size * inner) {
    for (const int index : indices) {
      for (int i = 0; i < inner; ++i)
        selected.Add(index == kPadding ? Value() : values.Get(start + index * inner + i));
    }
  }
}

}  // namespace

absl::Status CheckAxes(const wire::MicroBatch& batch) {
  for (const Field* field : ArrayFields()) {
    int64_t expected = 1;
    for (const int axis : ShapeOf(*field).axes()) expected *= AxisSize(batch, axis);
    const int actual = wire::MicroBatch::GetReflection()->FieldSize(batch, field);
    if (actual != expected && !(actual == 0 && ShapeOf(*field).may_be_absent())) {
      return absl::OutOfRangeError(absl::StrCat("a micro-batch has ", actual, " ", field->name(),
                                                " where its axes call for ", expected));
    }
  }
  return absl::OkStatus();
}

wire::MicroBatch SelectAlong(wire::Axis axis, const wire::MicroBatch& batch,
                             std::span<const int> indices) {
  wire::MicroBatch selected = batch;
  for (const Field* field : ArrayFields()) {
    int inner = 0;
    for (const int declared : ShapeOf(*field).axes())
      inner = declared == axis ? 1 : inner * AxisSize(batch, declared);
    if (inner == 0) continue;
    const auto select =
        field->cpp_type() == Field::CPPTYPE_FLOAT ? SelectValues<float> : SelectValues<int32_t>;
    select(*field, batch, AxisSize(batch, axis), inner, indices, selected);
  }
  return selected;
}

}  // namespace rankherd
