// This file provides collective communication among actors, through NCCL on GPUs and through UCC on
// the CPU. A program that uses it must link rankherd::collectives.
//
// All members of a group must call the same collectives in the same order, with the same types,
// sizes and labels. The library checks this, so a mistake is reported as a COLLECTIVE_MISMATCH that
// names the rank that differs. If a rank stalls, the error names that rank, and not the ranks that
// wait for it.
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

// An InBuffer refers to the input of a collective. It can be a contiguous tensor on the actor's
// device. It can also be host memory: one float, double, int32_t or int64_t, or a contiguous range
// of those types or of bytes. In a GPU group, host memory is copied to the GPU and back.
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

// An OutBuffer refers to the output of a collective. It accepts the same types as an InBuffer, but
// they must be writable.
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

// A CollectiveGroup runs collectives, and may only be used on a worker's main thread. Each method
// blocks until its result is ready and the ranks have confirmed that they made the same call.
//
// Failures are thrown as exceptions, which must propagate out of the actor's method. After a
// failure the group is unusable, and the job fails or recovers. A `label` names the call in error
// messages.
class CollectiveGroup {
 public:
  // Joins a group that the driver has created with Job::CreateGroup(), and waits for all members.
  CollectiveGroup(ActorContext& context, std::string_view name);
  CollectiveGroup(CollectiveGroup&&) noexcept;
  CollectiveGroup& operator=(CollectiveGroup&&) noexcept;
  ~CollectiveGroup();

  int rank() const;
  int size() const;

  // Reduces `data` in place. Bytes cannot be reduced, and a tensor must be f32, f64, bf16, i32 or
  // i64.
  void AllReduce(OutBuffer data, Reduction reduction = Reduction::kSum,
                 std::string_view label = "");
  // Reduces the members' inputs, splits the result evenly, and writes this rank's part to `output`.
  void ReduceScatter(OutBuffer output, InBuffer input, Reduction reduction = Reduction::kSum,
                     std::string_view label = "");
  // Writes the members' inputs to `output`, concatenated in rank order.
  void AllGather(OutBuffer output, InBuffer input, std::string_view label = "");
  // Sends a part of `input` to each rank, and receives a part of `output` from each rank. The
  // counts give the number of elements for each rank, and may be 0.
  void AllToAll(OutBuffer output, const std::vector<int64_t>& receive_counts, InBuffer input,
                const std::vector<int64_t>& send_counts, std::string_view label = "");
  void Broadcast(OutBuffer data, int root, std::string_view label = "");
  void Barrier(std::string_view label = "");

  // Send() and Receive() each block until the peer has made the matching call.
  void Send(InBuffer data, int to, std::string_view label = "");
  void Receive(OutBuffer data, int from, std::string_view label = "");

  // Sends `input` to the rank `distance` places ahead in the ring, and receives `output` from the
  // rank `distance` places behind. All members must call it together.
  void Shift(OutBuffer output, InBuffer input, int distance = 1, std::string_view label = "");

 private:
  struct Parts;
  std::unique_ptr<Parts> parts_;
};

}  // namespace rankherd
