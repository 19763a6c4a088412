// This file defines the extension module rankherd._collectives, which runs collectives on the
// memory of NumPy arrays and torch tensors. python/rankherd/group.py wraps it.
#include <nanobind/ndarray.h>

#include <array>
#include <memory>
#include <optional>

#include "bindings/worker.h"
#include "collectives/torch.h"
#include "rankherd/collective.h"

namespace rankherd {
namespace {

using Array = nb::ndarray<nb::ro, nb::c_contig>;

at::ScalarType ScalarTypeOf(const Array& array) {
  using Code = nb::dlpack::dtype_code;
  struct Row {
    Code code;
    int bits;
    at::ScalarType type;
  };
  static constexpr auto kTypes = std::to_array<Row>({{Code::Float, 16, at::kHalf},
                                                     {Code::Float, 32, at::kFloat},
                                                     {Code::Float, 64, at::kDouble},
                                                     {Code::Bfloat, 16, at::kBFloat16},
                                                     {Code::Int, 8, at::kChar},
                                                     {Code::Int, 16, at::kShort},
                                                     {Code::Int, 32, at::kInt},
                                                     {Code::Int, 64, at::kLong},
                                                     {Code::UInt, 8, at::kByte},
                                                     {Code::Bool, 8, at::kBool}});
  for (const Row& row : kTypes) {
    if (static_cast<Code>(array.dtype().code) == row.code && array.dtype().bits == row.bits)
      return row.type;
  }
  throw nb::type_error("a collective takes floats, signed integers, bytes or booleans");
}

// An aborted transfer may hold its tensor beyond the call, and free it on a thread that must not
// wait for the GIL.
void ReleaseArray(Array* array) {
  const auto release = [](void* own) {
    delete static_cast<Array*>(own);
    return 0;
  };
  std::ignore = OnMainThread() ? release(array) : Py_AddPendingCall(release, array);
}

// An Operand presents an array as a tensor on the group's device. It copies only an array that is
// elsewhere.
class Operand {
 public:
  Operand(const Array& array, at::Device device) {
    const at::Device home =
        array.device_type() == nb::device::cuda::value
            ? at::Device(at::kCUDA, static_cast<c10::DeviceIndex>(array.device_id()))
            : at::Device(at::kCPU);
    const auto options = at::TensorOptions(ScalarTypeOf(array)).device(home);
    const std::vector<int64_t> shape(array.shape_ptr(), array.shape_ptr() + array.ndim());
    own_ = array.size() == 0
               ? at::empty(shape, options)
               : at::from_blob(
                     const_cast<void*>(array.data()), shape,
                     [kept = new Array(array)](void* /*data*/) { ReleaseArray(kept); }, options);
    staged_ = own_.to(device);
  }

  const at::Tensor& operator*() const { return staged_; }
  void WriteBack() const {
    if (!own_.is_same(staged_)) own_.copy_(staged_);
  }

 private:
  at::Tensor own_;
  at::Tensor staged_;
};

class BoundGroup {
 public:
  BoundGroup(const BoundContext& bound, std::string_view name)
      : device_(bound.context->device()), group_(std::in_place, *bound.context, name) {}

  CollectiveGroup& group() {
    RequireMainThread();
    if (!group_) throw std::runtime_error("this group ended when the job recovered");
    return *group_;
  }
  void Close() { group_.reset(); }

  // Calls `collective` with the group and the tensors, of which the first is its output.
  template <class Collective, class... Inputs>
  void Run(const Collective& collective, const Array& output, const Inputs&... inputs) {
    const Operand result(output, device_);
    collective(group(), *result, *Operand(inputs, device_)...);
    result.WriteBack();
  }
  void Send(const Array& data, int to, std::string_view label) {
    group().Send(*Operand(data, device_), to, label);
  }

 private:
  const at::Device device_;
  std::optional<CollectiveGroup> group_;
};

void BindGroup(nb::module_& module) {
  using Self = BoundGroup&;
  using Label = std::string_view;
  using Counts = const std::vector<int64_t>&;
  using In = const Array&;
  nb::enum_<Reduction>(module, "Reduction")
      .value("sum", Reduction::kSum)
      .value("max", Reduction::kMax)
      .value("min", Reduction::kMin);
  nb::class_<BoundGroup>(module, "Group")
      .def(nb::init<const BoundContext&, std::string_view>(), WithoutGil())
      .def("close", &BoundGroup::Close, WithoutGil())
      .def("rank", [](Self self) { return self.group().rank(); })
      .def("size", [](Self self) { return self.group().size(); })
      .def(
          "barrier", [](Self self, Label label) { self.group().Barrier(label); }, WithoutGil())
      .def("send", &BoundGroup::Send, WithoutGil())
      .def(
          "receive",
          [](Self self, In data, int from, Label label) {
            self.Run([&](auto& group, auto& out) { group.Receive(out, from, label); }, data);
          },
          WithoutGil())
      .def(
          "all_reduce",
          [](Self self, In data, Reduction how, Label label) {
            self.Run([&](auto& group, auto& both) { group.AllReduce(both, how, label); }, data);
          },
          WithoutGil())
      .def(
          "broadcast",
          [](Self self, In data, int root, Label label) {
            self.Run([&](auto& group, auto& both) { group.Broadcast(both, root, label); }, data);
          },
          WithoutGil())
      .def(
          "reduce_scatter",
          [](Self self, In output, In input, Reduction how, Label label) {
            self.Run(
                [&](auto& group, auto& out, auto& in) { group.ReduceScatter(out, in, how, label); },
                output, input);
          },
          WithoutGil())
      .def(
          "all_gather",
          [](Self self, In output, In input, Label label) {
            self.Run([&](auto& group, auto& out, auto& in) { group.AllGather(out, in, label); },
                     output, input);
          },
          WithoutGil())
      .def(
          "shift",
          [](Self self, In output, In input, int distance, Label label) {
            self.Run(
                [&](auto& group, auto& out, auto& in) { group.Shift(out, in, distance, label); },
                output, input);
          },
          WithoutGil())
      .def(
          "all_to_all",
          [](Self self, In output, In input, Counts received, Counts sent, Label label) {
            self.Run([&](auto& group, auto& out,
                         auto& in) { group.AllToAll(out, received, in, sent, label); },
                     output, input);
          },
          WithoutGil());
}

}  // namespace
}  // namespace rankherd

NB_MODULE(_collectives, module) {  // NOLINT(performance-unnecessary-value-param)
  rankherd::BindGroup(module);
}
