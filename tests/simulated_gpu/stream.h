// Streams, events and graphs. Each stream runs its tasks on a thread of its own, so the host runs
// ahead of the device, and streams are ordered only by the events that they wait for.
#pragma once

#include <cuda_runtime_api.h>

#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <vector>

namespace rankherd::simulated_gpu {

using Task = std::function<void()>;

// The tasks of all streams that joined a capture, in the order in which the host gave them.
struct Graph {
  uint64_t id = 0;
  bool capturing = true;
  std::vector<Task> tasks = {};
};

class Stream;

// A point in a stream. One that was never recorded has been reached.
struct Event {
  bool Reached() const;
  void Await() const;

  Stream* stream = nullptr;
  int64_t position = 0;
  // The event belongs to this graph if it was recorded during a capture.
  std::shared_ptr<Graph> graph = {};
};

// Streams live for as long as the process, as those of LibTorch's pool do.
class Stream {
 public:
  static cudaStream_t Create();
  // `call` is about to use the stream, and so needs the context. Null is the default stream.
  static Stream& Of(cudaStream_t handle, const char* call);

  // Blocks while the queue is full, as a launch does.
  void Submit(Task task);
  Event Record();
  void WaitFor(const Event& event);

  // These block the host, and count as a sync.
  void Synchronize(const char* call);
  static void SynchronizeAll(const char* call);

  void BeginCapture(cudaStreamCaptureMode mode);
  std::shared_ptr<Graph> EndCapture();
  // Null unless the stream is being captured.
  std::shared_ptr<Graph> capture();

 private:
  friend struct Event;

  Stream() = default;
  static void DrainAtExit();
  [[noreturn]] void Work();

  std::mutex mutex_;
  std::condition_variable has_work_;
  std::condition_variable has_advanced_;
  std::deque<Task> queue_;
  int64_t submitted_ = 0;
  int64_t completed_ = 0;
  std::shared_ptr<Graph> graph_;
};

// It is a violation if the calling thread is capturing, unless it has relaxed its capture mode.
void ForbidDuringCapture(const char* call);
cudaStreamCaptureMode ExchangeCaptureMode(cudaStreamCaptureMode mode);

}  // namespace rankherd::simulated_gpu
