#include "bindings/segments.h"

#include <fcntl.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/tuple.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstring>
#include <list>
#include <memory>
#include <numeric>
#include <tuple>

#include "absl/base/no_destructor.h"
#include "absl/synchronization/mutex.h"
#include "common/file.h"
#include "common/status.h"

namespace rankherd {
namespace {

// If a message does not fit within these limits, it goes through the connection instead.
constexpr size_t kMaxSegments = 8;
constexpr size_t kMaxPoolBytes = size_t{2} << 30;
constexpr size_t kHeaderBytes = 4096;
// This is MADV_POPULATE_READ, which older headers lack and older kernels ignore.
constexpr int kPopulateForReading = 22;

struct SegmentHeader {
  // This number changes with each use of the segment.
  uint64_t use;
  // The number of readers that have not mapped the segment yet.
  std::atomic<int64_t> awaited;
};

// The sender's process id, its descriptor of the segment, the use, and the size of the contents.
using SegmentTicket = std::tuple<int, int, uint64_t, size_t>;

class Mapping {
 public:
  Mapping(int file, size_t offset, size_t bytes, int flags)
      : start_(
            mmap(nullptr, bytes, PROT_READ | PROT_WRITE, flags, file, static_cast<off_t>(offset))),
        bytes_(bytes) {
    if (start_ == MAP_FAILED) throw std::bad_alloc();
  }
  Mapping(const Mapping&) = delete;
  ~Mapping() { munmap(start_, bytes_); }

  char* data() const { return static_cast<char*>(start_); }
  SegmentHeader& header() const { return *static_cast<SegmentHeader*>(start_); }

 private:
  void* const start_;
  const size_t bytes_;
};

struct Segment {
  Segment(Descriptor file, size_t bytes)
      : file(std::move(file)),
        bytes(bytes),
        memory(this->file.get(), 0, kHeaderBytes + bytes, MAP_SHARED | MAP_POPULATE) {}

  bool is_awaited() const { return memory.header().awaited > 0; }

  const Descriptor file;
  const size_t bytes;
  const Mapping memory;
};

class SegmentPool {
 public:
  std::optional<SegmentTicket> Share(const std::vector<std::string_view>& parts, int readers) {
    size_t bytes = 0;
    for (const std::string_view part : parts) bytes += part.size();
    const absl::MutexLock lock(mutex_);
    const Segment* segment = Reuse(bytes);
    if (segment == nullptr) segment = Add(bytes);
    if (segment == nullptr) return std::nullopt;
    char* next = segment->memory.data() + kHeaderBytes;
    for (const std::string_view part : parts) next = std::ranges::copy(part, next).out;
    segment->memory.header().use = ++uses_;
    segment->memory.header().awaited = readers;
    flock(segment->file.get(), LOCK_UN);
    return SegmentTicket(getpid(), segment->file.get(), uses_, bytes);
  }

 private:
  // Returns a segment of about this size that no reader needs any more, with its lock held.
  const Segment* Reuse(size_t bytes) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    for (const Segment& segment : segments_) {
      if (segment.bytes >= bytes && segment.bytes <= 2 * bytes && !segment.is_awaited() &&
          flock(segment.file.get(), LOCK_EX | LOCK_NB) == 0)
        return &segment;
    }
    return nullptr;
  }

  // To make room, this closes the oldest segments that all their readers have mapped.
  const Segment* Add(size_t bytes) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    const auto add_size = [](size_t sum, const Segment& segment) { return sum + segment.bytes; };
    while (segments_.size() == kMaxSegments ||
           std::accumulate(segments_.begin(), segments_.end(), bytes, add_size) > kMaxPoolBytes) {
      const auto oldest = std::ranges::find(segments_, false, &Segment::is_awaited);
      if (oldest == segments_.end()) return nullptr;
      segments_.erase(oldest);
    }
    Descriptor file(memfd_create("rankherd-arrays", MFD_CLOEXEC));
    if (ftruncate(file.get(), static_cast<off_t>(kHeaderBytes + bytes)) != 0) return nullptr;
    return &segments_.emplace_back(std::move(file), bytes);
  }

  absl::Mutex mutex_;
  std::list<Segment> segments_ ABSL_GUARDED_BY(mutex_);
  uint64_t uses_ ABSL_GUARDED_BY(mutex_) = 0;
};

std::unique_ptr<Mapping> MapSegment(const SegmentTicket& ticket) {
  const auto [process, descriptor, use, bytes] = ticket;
  const std::string path = absl::StrCat("/proc/", process, "/fd/", descriptor);
  const Descriptor file(open(path.c_str(), O_RDWR | O_CLOEXEC));
  uint64_t found = 0;
  if (TEMP_FAILURE_RETRY(flock(file.get(), LOCK_SH)) != 0 ||
      pread(file.get(), &found, sizeof found, 0) != sizeof found || found != use) {
    throw StatusError(ToStatus(
        MakeError(v1::Error::NETWORK_FAULT,
                  absl::StrCat("process ", process, " no longer has the arrays that it sent")),
        absl::StatusCode::kUnavailable));
  }
  // The mapping keeps the open file, and with it the lock.
  auto contents = std::make_unique<Mapping>(file.get(), kHeaderBytes, bytes, MAP_PRIVATE);
  madvise(contents->data(), bytes, kPopulateForReading);
  --Mapping(file.get(), 0, kHeaderBytes, MAP_SHARED).header().awaited;
  return contents;
}

}  // namespace

void BindSegments(nb::module_& module) {
  module.def("share", [](nb::handle objects, int readers) {
    static absl::NoDestructor<SegmentPool> pool;
    const Buffers buffers(objects);
    const nb::gil_scoped_release release;
    return pool->Share(buffers.parts(), readers);
  });
  module.def("map_shared", [](const SegmentTicket& ticket) {
    Mapping* const mapping = [&] {
      const nb::gil_scoped_release release;
      return MapSegment(ticket).release();
    }();
    const nb::capsule owner(mapping, [](void* own) noexcept { delete static_cast<Mapping*>(own); });
    return nb::ndarray<nb::memview, uint8_t, nb::ndim<1>>(mapping->data(), {std::get<3>(ticket)},
                                                          owner);
  });
}

}  // namespace rankherd
