// This file lays out the memory that a driver or a worker shares with its agent.
//
// The process only writes and the agent only reads, and neither ever waits for the other. The agent
// can therefore see the last call and collective of a process that is stopped, hung or already
// dead.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <memory>
#include <string_view>

#include "absl/status/statusor.h"
#include "common/file.h"

namespace rankherd {

// A call to a whole gang gets the next multiple of this as its number. Calls to some of the gang's
// ranks count up from there, so a number also tells the latest call that every rank has received.
inline constexpr int64_t kWholeGangCallStep = int64_t{1} << 32;

// FixedText is a string with inline storage. Text beyond `kCapacity` bytes is truncated.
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

// This seqlock is double-buffered, and has a single writer. Because there are two copies, a
// reader always finds a complete one, even if the writer is stopped or killed during a Store().
template <class T>
class SeqLock {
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

// RecordCell, LaneCell and ActivityCell mirror the messages CollectiveRecord, Lane and Vitals in
// wire/vitals.proto, which explains their fields.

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
  // The number of operations that have been started. It is 0 in a cell that is not in use.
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

// A DisputeCell holds this rank's split sizes for an all-to-all in which the ranks' sizes did not
// match.
struct DisputeCell {
  static constexpr int kMaxRanks = 1024;

  int64_t epoch = 0;
  int32_t ranks = 0;
  std::array<int64_t, kMaxRanks> send_bytes = {};
  std::array<int64_t, kMaxRanks> receive_bytes = {};
};

// VitalsPage is the layout of the shared memory, which starts out filled with zeros.
struct VitalsPage {
  static constexpr int kLanes = 64;
  static constexpr int kRingSize = 32;

  std::atomic<uint64_t> heartbeats;
  std::atomic<uint64_t> progress;
  SeqLock<ActivityCell> activity;
  // The number of drivers that are connected to this worker.
  std::atomic<int32_t> callers;

  std::atomic<uint32_t> lanes_in_use;
  std::array<SeqLock<LaneCell>, kLanes> lanes;
  // `ring` is a ring buffer of recent collectives. The latest is at (records - 1) % kRingSize.
  std::atomic<uint64_t> records;
  std::array<SeqLock<RingCell>, kRingSize> ring;
  std::atomic<uint32_t> disputes;
  SeqLock<DisputeCell> dispute;

  // The crash handler sets `fatal_signal` only after it has written `crash_stack`.
  FixedText<16384> crash_stack;
  std::atomic<int32_t> fatal_signal;
};

// Creates an in-memory file for one VitalsPage. The file is sealed against shrinking, so that a
// process that maps it cannot get SIGBUS.
absl::StatusOr<Descriptor> NewVitalsFile();
absl::StatusOr<std::shared_ptr<VitalsPage>> MapVitals(int fd);

}  // namespace rankherd
