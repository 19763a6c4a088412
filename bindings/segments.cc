#include "bindings/segments.h"

#include <fcntl.h>
#include <nanobind/ndarray.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <list>
#include <memory>
#include <numeric>

#include "absl/base/no_destructor.h"
#include "absl/strings/match.h"
#include "absl/synchronization/mutex.h"
#include "common/file.h"
#include "common/status.h"

namespace rankherd {
namespace {

// If a message does not fit within these limits, it goes through the connection instead.
constexpr size_t kMaxSegments = 8;
constexpr size_t kMaxPoolBytes = size_t{2} << 30;
constexpr const char* kSegmentName = "rankherd-arrays";
constexpr size_t kHeaderBytes = 4096;
// This is MADV_POPULATE_READ, which older headers lack and older kernels ignore.
constexpr int kPopulateForReading = 22;

struct SegmentHeader {
  // This number changes with each use of the segment.
  uint64_t use;
  // The number of readers that have not mapped the segment yet.
  std::atomic<int64_t> awaited;
};

// A ticket travels as its bytes, which is safe between the processes of one node.
struct SegmentTicket {
  static SegmentTicket In(std::string_view message) {
    SegmentTicket ticket = {};
    message.copy(reinterpret_cast<char*>(&ticket), sizeof ticket, 1);
    return ticket;
  }

  pid_t sender;
  int descriptor;
  uint64_t use;
  size_t bytes;
};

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
    return SegmentTicket{getpid(), segment->file.get(), uses_, bytes};
  }

  void Clear() {
    const absl::MutexLock lock(mutex_);
    segments_.clear();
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
    Descriptor file(memfd_create(kSegmentName, MFD_CLOEXEC));
    if (ftruncate(file.get(), static_cast<off_t>(kHeaderBytes + bytes)) != 0) return nullptr;
    return &segments_.emplace_back(std::move(file), bytes);
  }

  absl::Mutex mutex_;
  std::list<Segment> segments_ ABSL_GUARDED_BY(mutex_);
  uint64_t uses_ ABSL_GUARDED_BY(mutex_) = 0;
};

// Returns the segment's file with a shared lock, unless the sender has closed or reused it.
std::optional<Descriptor> OpenSegment(const SegmentTicket& ticket) {
  const std::string path = absl::StrCat("/proc/", ticket.sender, "/fd/", ticket.descriptor);
  std::error_code gone;
  if (!absl::StrContains(fs::read_symlink(path, gone).string(), kSegmentName)) return std::nullopt;
  Descriptor file(open(path.c_str(), O_RDWR | O_CLOEXEC | O_NONBLOCK));
  uint64_t use = 0;
  if (flock(file.get(), LOCK_SH | LOCK_NB) != 0 ||
      pread(file.get(), &use, sizeof use, 0) != sizeof use || use != ticket.use)
    return std::nullopt;
  return file;
}

std::unique_ptr<Mapping> MapSegment(const SegmentTicket& ticket) {
  const std::optional<Descriptor> file = OpenSegment(ticket);
  if (!file) {
    throw StatusError(ToStatus(
        MakeError(v1::Error::NETWORK_FAULT, absl::StrCat("process ", ticket.sender,
                                                         " no longer has the arrays that it sent")),
        absl::StatusCode::kUnavailable));
  }
  // The mapping keeps the open file, and with it the lock.
  auto contents = std::make_unique<Mapping>(file->get(), kHeaderBytes, ticket.bytes, MAP_PRIVATE);
  madvise(contents->data(), ticket.bytes, kPopulateForReading);
  --Mapping(file->get(), 0, kHeaderBytes, MAP_SHARED).header().awaited;
  return contents;
}

}  // namespace

void GiveUpSegmentOf(std::string_view message) {
  if (!NamesASegment(message)) return;
  if (const std::optional<Descriptor> file = OpenSegment(SegmentTicket::In(message)))
    Mapping(file->get(), 0, kHeaderBytes, MAP_SHARED).header().awaited = 0;
}

void BindSegments(nb::module_& module) {
  static absl::NoDestructor<SegmentPool> pool;
  module.attr("TICKET_BYTES") = sizeof(SegmentTicket);
  module.def("close_segments", [] { pool->Clear(); }, WithoutGil());
  module.def("share", [](nb::handle objects, int readers) {
    const Buffers buffers(objects);
    const std::optional<SegmentTicket> ticket = [&] {
      const nb::gil_scoped_release release;
      return pool->Share(buffers.parts(), readers);
    }();
    return ticket ? nb::bytes(&*ticket, sizeof *ticket) : nb::bytes("");
  });
  module.def("map_shared", [](const nb::bytearray& message) {
    const SegmentTicket ticket = SegmentTicket::In({message.c_str(), message.size()});
    Mapping* const mapping = [&] {
      const nb::gil_scoped_release release;
      return MapSegment(ticket).release();
    }();
    const nb::capsule owner(mapping, [](void* own) noexcept { delete static_cast<Mapping*>(own); });
    return nb::ndarray<nb::memview, uint8_t, nb::ndim<1>>(mapping->data(), {ticket.bytes}, owner);
  });
}

}  // namespace rankherd
