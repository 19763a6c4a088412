// Collectives among actors: through NCCL on GPUs, and through UCC on the CPU. A program that uses
// them links rankherd::collectives.
//
// All members must make the same collectives, with the same types, sizes and labels, in the same
// order. That is checked, so a mistake is a COLLECTIVE_MISMATCH that names the odd rank, and
// whoever stalls is named, not those that wait for it.
#pragma once

#include <cstdint>
#include <memory>
#include <ranges>
#include <span>
#include <string_view>
#include <type_traits>
#include <vector>

#include "rankherd/actor.h"

namespace at {
class Tensor;
}

namespace rankherd {

enum class Reduction : uint8_t { kSum, kMax, kMin };

namespace internal {

enum class Element : uint8_t { kFloat, kDouble, kInt32, kInt64, kByte };

template <class T>
concept IsElement =
    std::is_same_v<T, float> || std::is_same_v<T, double> ||
    (std::is_integral_v<T> && (sizeof(T) == 1 || (std::is_signed_v<T> && sizeof(T) >= 4)));

template <class Range>
concept IsElements =
    std::ranges::contiguous_range<Range> && IsElement<std::ranges::range_value_t<Range>>;

template <IsElement T>
constexpr Element ElementOf() {
  if (std::is_floating_point_v<T>) return sizeof(T) == 4 ? Element::kFloat : Element::kDouble;
  return sizeof(T) == 1 ? Element::kByte : sizeof(T) == 4 ? Element::kInt32 : Element::kInt64;
}

}  // namespace internal

// An argument that a collective reads: a contiguous tensor on the actor's device, or on the host
// one float, double, int32_t or int64_t, or a contiguous range of those or of bytes. A GPU's group
// copies the host's there and back.
class InBuffer {
 public:
  // NOLINTBEGIN(google-explicit-constructor)
  InBuffer(const at::Tensor& tensor) : tensor_(&tensor) {}
  template <internal::IsElement T>
  InBuffer(const T& value) : InBuffer(std::span(&value, 1)) {}
  template <internal::IsElements Range>
  InBuffer(const Range& range)
      : data_(std::ranges::data(range)),
        count_(std::ranges::ssize(range)),
        element_(internal::ElementOf<std::ranges::range_value_t<Range>>()) {}
  // NOLINTEND(google-explicit-constructor)

 private:
  friend class StagedBuffer;

  const at::Tensor* tensor_ = nullptr;
  const void* data_ = nullptr;
  int64_t count_ = 0;
  internal::Element element_ = internal::Element::kByte;
};

// The same, for one that it writes.
class OutBuffer : public InBuffer {
 public:
  // NOLINTBEGIN(google-explicit-constructor)
  OutBuffer(const at::Tensor& tensor) : InBuffer(tensor) {}
  template <internal::IsElement T>
  OutBuffer(T& value) : InBuffer(value) {}
  template <internal::IsElements Range>
    requires std::ranges::output_range<Range, std::ranges::range_value_t<Range>>
  OutBuffer(Range&& range) : InBuffer(range) {}
  // NOLINTEND(google-explicit-constructor)
};

// For a worker's main thread. Each method returns once its result is there and the ranks have
// agreed on it. A failure is thrown, and must be left to end the actor's method: the group is then
// of no more use, and the job fails or recovers. A `label` is shown in errors.
class CollectiveGroup {
 public:
  // Of a group that the driver has made with Job::CreateGroup(). Waits for all members.
  CollectiveGroup(ActorContext& context, std::string_view name);
  CollectiveGroup(CollectiveGroup&&) noexcept;
  CollectiveGroup& operator=(CollectiveGroup&&) noexcept;
  ~CollectiveGroup();

  int rank() const;
  int size() const;

  // Bytes cannot be reduced. Tensors can in f32, f64, bf16, i32 and i64.
  void AllReduce(OutBuffer data, Reduction reduction = Reduction::kSum,
                 std::string_view label = "");
  // `output` is this rank's even share of the reduced inputs.
  void ReduceScatter(OutBuffer output, InBuffer input, Reduction reduction = Reduction::kSum,
                     std::string_view label = "");
  // `output` is the members' inputs, by rank.
  void AllGather(OutBuffer output, InBuffer input, std::string_view label = "");
  // The counts are of elements, by rank, and may be 0.
  void AllToAll(OutBuffer output, const std::vector<int64_t>& receive_counts, InBuffer input,
                const std::vector<int64_t>& send_counts, std::string_view label = "");
  void Broadcast(OutBuffer data, int root, std::string_view label = "");
  void Barrier(std::string_view label = "");

  // Each waits for its other end.
  void Send(InBuffer data, int to, std::string_view label = "");
  void Receive(OutBuffer data, int from, std::string_view label = "");

  // All members together: each sends to the rank `distance` after it, around the ring.
  void Shift(OutBuffer output, InBuffer input, int distance = 1, std::string_view label = "");

 private:
  struct Parts;
  std::unique_ptr<Parts> parts_;
};

}  // namespace rankherd
