// The memory that a supervised process shares with its agent.
//
// The process only writes and the agent only reads, and neither ever waits for the other. So the
// agent sees the last phase and collective of a process that is stopped, wedged or already dead.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <memory>
#include <string_view>

#include "absl/status/statusor.h"
#include "common/file.h"

namespace rankherd {

// Longer text is cut short.
template <size_t kCapacity>
class FixedText {
 public:
  FixedText& operator=(std::string_view text) {
    size_ = 0;
    Append(text);
    return *this;
  }

  void Append(std::string_view text) { size_ += text.copy(&bytes_[size_], kCapacity - size_); }
  std::string_view view() const { return {bytes_.data(), std::min<size_t>(size_, kCapacity)}; }

 private:
  uint32_t size_ = 0;
  std::array<char, kCapacity + 1> bytes_ = {};
};

// A value with one writer. There are two copies, so that one is whole wherever the writer stops.
template <class T>
class Published {
 public:
  void Store(const T& value) {
    const uint64_t next = version_.load(std::memory_order_relaxed) + 1;
    copies_[next % 2] = value;
    version_.exchange(next);
  }

  T Load() const {
    while (true) {
      const uint64_t version = version_.load();
      const T value = copies_[version % 2];
      std::atomic_signal_fence(std::memory_order_seq_cst);  // x86 keeps loads in order.
      if (version_.load() == version) return value;
    }
  }

 private:
  std::atomic<uint64_t> version_;
  std::array<T, 2> copies_;
};

// The fields of the next three mean what those of wire/vitals.proto do.

struct RecordCell {
  int64_t sequence = 0;
  uint64_t digest = 0;
  int64_t call = 0;
  FixedText<48> group = {};
  FixedText<32> operation = {};
  FixedText<64> tensor = {};
  FixedText<64> label = {};
};

struct LaneKey {
  bool operator==(const LaneKey&) const = default;

  int64_t epoch = 0;
  int32_t from = 0;
  int32_t to = 0;
};

struct LaneCell {
  LaneKey key = {};
  uint8_t on_stream = 0;
  uint8_t awaited = 0;
  // 0 in a cell that is not in use.
  int64_t started = 0;
  int64_t reached = 0;
  int64_t completed = 0;
  RecordCell oldest = {};
  RecordCell unagreed = {};
};

struct ActivityCell {
  struct Declaration {
    int32_t limit = 0;
    int64_t own_limit_ms = 0;
    FixedText<320> what = {};
  };

  FixedText<100> role = {};
  FixedText<64> method = {};
  int64_t call = 0;
  int64_t returned_call = 0;
  int64_t calls = 0;
  int64_t replies = 0;
  int32_t wait = 0;
  Declaration declared = {};
};

struct RingCell {
  LaneKey lane = {};
  RecordCell record = {};
};

// The parts of an all-to-all that did not fit together.
struct DisputeCell {
  static constexpr int kMaxRanks = 1024;

  int64_t epoch = 0;
  int32_t ranks = 0;
  std::array<int64_t, kMaxRanks> send_bytes = {};
  std::array<int64_t, kMaxRanks> receive_bytes = {};
};

// All zeros at first.
struct VitalsPage {
  static constexpr int kLanes = 64;
  static constexpr int kRingSize = 32;

  std::atomic<uint64_t> heartbeats;
  std::atomic<uint64_t> progress;
  Published<ActivityCell> activity;
  // The count of drivers that are connected to a worker.
  std::atomic<int32_t> callers;

  std::atomic<uint32_t> lanes_in_use;
  std::array<Published<LaneCell>, kLanes> lanes;
  // The latest is at (records - 1) % kRingSize.
  std::atomic<uint64_t> records;
  std::array<Published<RingCell>, kRingSize> ring;
  std::atomic<uint32_t> disputes;
  Published<DisputeCell> dispute;

  // The signal is set once the stack is written.
  FixedText<16384> crash_stack;
  std::atomic<int32_t> fatal_signal;
};

// A file that holds one page, and can never shrink under those who map it.
absl::StatusOr<Descriptor> NewVitalsFile();
absl::StatusOr<std::shared_ptr<VitalsPage>> MapVitals(int fd);

}  // namespace rankherd
