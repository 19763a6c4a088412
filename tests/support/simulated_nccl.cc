#include "tests/support/simulated_nccl.h"

#include <unistd.h>

#include <cstdlib>
#include <deque>
#include <functional>
#include <map>

#include "common/exception.h"
#include "common/file.h"
#include "common/log.h"
#include "common/status.h"

namespace rankherd {
namespace {

class SimulatedNccl final : public NcclApi {
 public:
  explicit SimulatedNccl(const SimulatedGpu& gpu) : gpu_(gpu) {}

  absl::StatusOr<std::string> GetUniqueId() override {
    std::string pattern = fs::temp_directory_path() / "simulated-nccl-XXXXXX";
    return mkdtemp(pattern.data());
  }

  absl::Status CommInitRank(int size, const std::string& id, int rank) override {
    folder_ = id;
    size_ = size;
    rank_ = rank;
    polls_until_ready_ = 3;
    return absl::OkStatus();
  }

  absl::StatusOr<bool> Ready() override {
    if (const int code = gpu_.async_error; code != 0)
      return NcclFailure({at::kCUDA, 0}, "ncclCommGetAsyncError", code, "simulated");
    if (polls_until_ready_ > 0) --polls_until_ready_;
    return polls_until_ready_ == 0;
  }

  void Abort() override {
    if (gpu_.abort_blocks) Log("the abort blocks");
    while (gpu_.abort_blocks) pause();
    stream_->clear();
  }

  absl::StatusOr<std::unique_ptr<StreamEvent>> FollowComputeStream() override {
    follows_compute_ = true;
    stream_->emplace_back([&gpu = gpu_] { return !gpu.compute_stalls && !gpu.links_stall; });
    return std::make_unique<ComputeEvent>(gpu_);
  }

  absl::StatusOr<std::unique_ptr<StreamEvent>> RecordEvent() override {
    if (polls_until_ready_ > 0) return absl::InternalError("an event was recorded before Ready()");
    follows_compute_ = false;
    auto event = std::make_unique<TransferEvent>(stream_);
    stream_->emplace_back([reached = event->reached] { return *reached = true; });
    return event;
  }

  absl::StatusOr<bool> HoldComputeStream(StreamEvent& /*event*/) override {
    return gpu_.host_runs_ahead.load();
  }

  absl::Status AllReduce(const void* input, void* output, size_t count, at::ScalarType type,
                         Reduction reduction) override {
    return Reduce(input, 0, output, count, type, reduction);
  }

  absl::Status ReduceScatter(const void* input, void* output, size_t count, at::ScalarType type,
                             Reduction reduction) override {
    return Reduce(input, count * c10::elementSize(type), output, count, type, reduction);
  }

  absl::Status AllGather(const void* input, void* output, size_t bytes) override {
    for (int peer = 0; peer < size_; ++peer) QueueWrite(input, bytes, peer);
    for (int peer = 0; peer < size_; ++peer)
      QueueRead(static_cast<char*>(output) + peer * bytes, bytes, peer);
    return Launched();
  }

  absl::Status Broadcast(void* buffer, size_t bytes, int root) override {
    for (int peer = 0; rank_ == root && peer < size_; ++peer) QueueWrite(buffer, bytes, peer);
    QueueRead(buffer, bytes, root);
    return Launched();
  }

  absl::Status Send(const void* buffer, size_t bytes, int peer) override {
    QueueWrite(buffer, bytes, peer);
    return in_group_ ? absl::OkStatus() : Launched();
  }

  absl::Status Receive(void* buffer, size_t bytes, int peer) override {
    if (in_group_) {
      grouped_reads_.emplace_back([=, this] { QueueRead(buffer, bytes, peer); });
      return absl::OkStatus();
    }
    QueueRead(buffer, bytes, peer);
    return Launched();
  }

  absl::Status GroupStart() override {
    in_group_ = true;
    return absl::OkStatus();
  }

  absl::Status GroupEnd() override {
    in_group_ = false;
    for (const auto& queue_read : std::exchange(grouped_reads_, {})) queue_read();
    return Launched();
  }

 private:
  // Each task returns false for as long as it has to wait.
  using Stream = std::deque<std::function<bool()>>;

  struct ComputeEvent final : StreamEvent {
    explicit ComputeEvent(const SimulatedGpu& device) : gpu(device) {}
    absl::StatusOr<bool> Reached() override { return !gpu.compute_stalls; }

    const SimulatedGpu& gpu;
  };

  struct TransferEvent final : StreamEvent {
    explicit TransferEvent(std::shared_ptr<Stream> tasks) : stream(std::move(tasks)) {}

    // Ranks whose sizes differ may break each other's devices.
    absl::StatusOr<bool> Reached() override {
      const absl::Status thrown = Catch([&] {
        while (!stream->empty() && stream->front()()) stream->pop_front();
      });
      if (!thrown.ok())
        return DeviceFailure({at::kCUDA, 0}, "cudaEventQuery", 700, thrown.message());
      return *reached;
    }

    std::shared_ptr<Stream> stream;
    std::shared_ptr<bool> reached = std::make_shared<bool>(false);
  };

  absl::Status Launched() {
    if (polls_until_ready_ > 0) return absl::InternalError("NCCL was called before Ready()");
    if (!follows_compute_)
      return absl::InternalError("a collective may overtake the kernel that writes its input");
    polls_until_ready_ = 2;
    return absl::OkStatus();
  }

  fs::path NextMessage(int from, int to, std::map<int, int>& counts, int peer) const {
    return folder_ / absl::StrCat(from, "-", to, "-", counts[peer]++);
  }

  void QueueWrite(const void* buffer, size_t bytes, int peer) {
    stream_->emplace_back([=, path = NextMessage(rank_, peer, sent_, peer)] {
      const fs::path draft = path.string() + ".draft";
      ThrowIfError(AppendToFile(draft, {static_cast<const char*>(buffer), bytes}));
      ThrowIfError(Rename(draft, path));
      return true;
    });
  }

  void QueueRead(void* buffer, size_t bytes, int peer) {
    stream_->emplace_back([=, path = NextMessage(peer, rank_, received_, peer)] {
      if (!Exists(path)) return false;
      const std::string data = ValueOrThrow(ReadFile(path, static_cast<int64_t>(bytes)));
      if (data.copy(static_cast<char*>(buffer), bytes) != bytes)
        throw std::length_error("the ranks' sizes differ");
      return fs::remove(path);
    });
  }

  // Each peer gets the `count` elements that start `stride` bytes after the previous peer's.
  absl::Status Reduce(const void* input, size_t stride, void* output, size_t count,
                      at::ScalarType type, Reduction reduction) {
    const at::Tensor parts = at::empty({size_, static_cast<int64_t>(count)}, type);
    const size_t bytes = count * parts.element_size();
    for (int peer = 0; peer < size_; ++peer)
      QueueWrite(static_cast<const char*>(input) + peer * stride, bytes, peer);
    for (int peer = 0; peer < size_; ++peer) QueueRead(parts[peer].data_ptr(), bytes, peer);
    stream_->emplace_back([=] {
      at::from_blob(output, {parts.size(1)}, type)
          .copy_(reduction == Reduction::kSum   ? parts.sum(0)
                 : reduction == Reduction::kMax ? parts.amax(0)
                                                : parts.amin(0));
      return true;
    });
    return Launched();
  }

  const SimulatedGpu& gpu_;
  fs::path folder_;
  int size_ = 0;
  int rank_ = 0;
  int polls_until_ready_ = 0;
  bool follows_compute_ = false;
  bool in_group_ = false;
  std::vector<std::function<void()>> grouped_reads_;
  std::map<int, int> sent_;
  std::map<int, int> received_;
  std::shared_ptr<Stream> stream_ = std::make_shared<Stream>();
};

}  // namespace

std::unique_ptr<NcclApi> NewSimulatedNccl(const SimulatedGpu& gpu) {
  return std::make_unique<SimulatedNccl>(gpu);
}

}  // namespace rankherd
