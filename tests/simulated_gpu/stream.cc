#include "tests/simulated_gpu/stream.h"

#include <atomic>
#include <string>
#include <thread>
#include <utility>

#include "tests/simulated_gpu/process.h"

namespace rankherd::simulated_gpu {
namespace {

constexpr size_t kQueueDepth = 1024;

std::mutex streams_mutex;
std::vector<Stream*>& all_streams = *new std::vector<Stream*>;

thread_local bool thread_is_capturing = false;
thread_local cudaStreamCaptureMode capture_mode = cudaStreamCaptureModeGlobal;

std::vector<Stream*> AllStreams() {
  const std::scoped_lock lock(streams_mutex);
  return all_streams;
}

[[noreturn]] void SyncDuringCapture(const char* call) {
  Violation(std::string("a sync during capture: ") + call + " cannot be part of a CUDA graph");
}

}  // namespace

bool Event::Reached() const {
  if (stream == nullptr) return true;
  const std::scoped_lock lock(stream->mutex_);
  return stream->completed_ >= position;
}

void Event::Await() const {
  if (stream == nullptr) return;
  std::unique_lock lock(stream->mutex_);
  stream->has_advanced_.wait(lock, [this] { return stream->completed_ >= position; });
}

cudaStream_t Stream::Create() {
  const std::scoped_lock lock(streams_mutex);
  return reinterpret_cast<cudaStream_t>(all_streams.emplace_back(new Stream));
}

Stream& Stream::Of(cudaStream_t handle, const char* call) {
  UseContext(call);
  static auto* const default_stream = Create();
  return *reinterpret_cast<Stream*>(handle == nullptr ? default_stream : handle);
}

void Stream::Submit(Task task) {
  if (const std::shared_ptr<Graph> graph = capture())
    return graph->tasks.push_back(std::move(task));
  std::unique_lock lock(mutex_);
  if (submitted_ == 0) {
    std::atexit(&DrainAtExit);
    std::thread(&Stream::Work, this).detach();
  }
  has_advanced_.wait(lock, [this] { return queue_.size() < kQueueDepth; });
  queue_.push_back(std::move(task));
  ++submitted_;
  lock.unlock();
  has_work_.notify_one();
}

// A kernel must not run while LibTorch is being torn down, but a stuck one must not hold the exit.
void Stream::DrainAtExit() {
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(5);
  for (Stream* stream : AllStreams()) {
    std::unique_lock lock(stream->mutex_);
    stream->has_advanced_.wait_until(lock, deadline,
                                     [&] { return stream->completed_ == stream->submitted_; });
  }
}

void Stream::Work() {
  std::unique_lock lock(mutex_);
  while (true) {
    has_work_.wait(lock, [this] { return !queue_.empty(); });
    Task task = std::move(queue_.front());
    queue_.pop_front();
    lock.unlock();
    std::exchange(task, nullptr)();
    lock.lock();
    ++completed_;
    has_advanced_.notify_all();
  }
}

Event Stream::Record() {
  if (std::shared_ptr<Graph> graph = capture()) return {.graph = std::move(graph)};
  const std::scoped_lock lock(mutex_);
  return {.stream = this, .position = submitted_};
}

void Stream::WaitFor(const Event& event) {
  if (event.graph != nullptr) {
    const std::scoped_lock lock(mutex_);
    graph_ = event.graph;
  } else if (event.stream != nullptr && capture() != nullptr) {
    Violation("a stream that is being captured waits for work outside its graph");
  } else if (!event.Reached()) {
    Submit([event] { event.Await(); });
  }
}

void Stream::Synchronize(const char* call) {
  if (capture() != nullptr) SyncDuringCapture(call);
  ForbidDuringCapture(call);
  Count(&Counts::syncs);
  Record().Await();
}

void Stream::SynchronizeAll(const char* call) {
  UseContext(call);
  Count(&Counts::syncs);
  for (Stream* stream : AllStreams()) {
    if (stream->capture() != nullptr) SyncDuringCapture(call);
    stream->Record().Await();
  }
}

void Stream::BeginCapture(cudaStreamCaptureMode mode) {
  static std::atomic<uint64_t> captures = 0;
  thread_is_capturing = mode != cudaStreamCaptureModeRelaxed;
  const std::scoped_lock lock(mutex_);
  graph_ = std::make_shared<Graph>(Graph{.id = ++captures});
}

std::shared_ptr<Graph> Stream::EndCapture() {
  thread_is_capturing = false;
  const std::scoped_lock lock(mutex_);
  graph_->capturing = false;
  return std::exchange(graph_, nullptr);
}

std::shared_ptr<Graph> Stream::capture() {
  const std::scoped_lock lock(mutex_);
  return graph_ != nullptr && graph_->capturing ? graph_ : nullptr;
}

void ForbidDuringCapture(const char* call) {
  if (thread_is_capturing && capture_mode != cudaStreamCaptureModeRelaxed) SyncDuringCapture(call);
}

cudaStreamCaptureMode ExchangeCaptureMode(cudaStreamCaptureMode mode) {
  return std::exchange(capture_mode, mode);
}

}  // namespace rankherd::simulated_gpu
