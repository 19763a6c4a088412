// The CUDA runtime's calls for streams, events and graphs.
#include <cuda_runtime_api.h>

#include "tests/simulated_gpu/cuda_result.h"
#include "tests/simulated_gpu/process.h"
#include "tests/simulated_gpu/stream.h"

namespace rankherd::simulated_gpu {
namespace {

Event& EventOf(cudaEvent_t handle) { return *reinterpret_cast<Event*>(handle); }

// The handle of a graph and that of its executable form each own a reference to the graph.
using SharedGraph = std::shared_ptr<Graph>;
SharedGraph& GraphOf(void* handle) { return *static_cast<SharedGraph*>(handle); }

void BlockWhileEventsDo() {
  while (Fault(kEventsBlock) && Count(&Counts::aborted_communicators, 0) == 0) Nap();
}

}  // namespace

extern "C" {

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  return Answer(greatest, -5);
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned /*flags*/,
                                         int /*priority*/) {
  UseContext("cudaStreamCreate");
  return Answer(stream, Stream::Create());
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  Stream::Of(stream, "cudaStreamSynchronize").Synchronize("cudaStreamSynchronize");
  return Result();
}

cudaError_t cudaDeviceSynchronize() {
  Stream::SynchronizeAll("cudaDeviceSynchronize");
  return Result();
}

cudaError_t cudaStreamQuery(cudaStream_t stream) {
  ForbidDuringCapture("cudaStreamQuery");
  const bool idle = Stream::Of(stream, "cudaStreamQuery").Record().Reached();
  return Result(idle ? cudaSuccess : cudaErrorNotReady);
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned /*flags*/) {
  Stream::Of(stream, "cudaStreamWaitEvent").WaitFor(EventOf(event));
  return Result();
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned /*flags*/) {
  UseContext("cudaEventCreate");
  return Answer(event, reinterpret_cast<cudaEvent_t>(new Event));
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  UseContext("cudaEventDestroy");
  BlockWhileEventsDo();
  delete &EventOf(event);
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  EventOf(event) = Stream::Of(stream, "cudaEventRecord").Record();
  return Result();
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned /*flags*/) {
  return cudaEventRecord(event, stream);
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  UseContext("cudaEventQuery");
  ForbidDuringCapture("cudaEventQuery");
  if (EventOf(event).graph != nullptr) Violation("an event of a CUDA graph is queried");
  BlockWhileEventsDo();
  return Result(EventOf(event).Reached() ? cudaSuccess : cudaErrorNotReady);
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  UseContext("cudaEventSynchronize");
  ForbidDuringCapture("cudaEventSynchronize");
  Count(&Counts::syncs);
  EventOf(event).Await();
  return Result();
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode mode) {
  if (stream == nullptr) return Result(cudaErrorStreamCaptureUnsupported);
  Stream::Of(stream, "cudaStreamBeginCapture").BeginCapture(mode);
  return Result();
}

cudaError_t cudaStreamEndCapture(cudaStream_t handle, cudaGraph_t* graph) {
  Stream& stream = Stream::Of(handle, "cudaStreamEndCapture");
  if (stream.capture() == nullptr) return Result(cudaErrorIllegalState);
  return Answer(graph, reinterpret_cast<cudaGraph_t>(new SharedGraph(stream.EndCapture())));
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status,
                                     unsigned long long* id, cudaGraph_t* /*graph*/,
                                     const cudaGraphNode_t** /*dependencies*/,
                                     const cudaGraphEdgeData** /*edges*/, size_t* /*count*/) {
  const SharedGraph graph = Stream::Of(stream, "cudaStreamGetCaptureInfo").capture();
  if (graph != nullptr && id != nullptr) *id = graph->id;
  return Answer(status,
                graph != nullptr ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone);
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  return cudaStreamGetCaptureInfo(stream, status, nullptr, nullptr, nullptr, nullptr, nullptr);
}

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  return Answer(mode, ExchangeCaptureMode(*mode));
}

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t* /*nodes*/, size_t* count) {
  return Answer(count, GraphOf(graph)->tasks.size());
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* executable, cudaGraph_t graph,
                                          unsigned long long /*flags*/) {
  Count(&Counts::graph_captures);
  return Answer(executable, reinterpret_cast<cudaGraphExec_t>(new SharedGraph(GraphOf(graph))));
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream) {
  Count(&Counts::launches);
  Count(&Counts::graph_launches);
  Stream::Of(stream, "cudaGraphLaunch").Submit([graph = GraphOf(executable)] {
    for (size_t i = Fault(kGraphsAreWrong) ? 1 : 0; i < graph->tasks.size(); ++i) {
      while (i == graph->tasks.size() / 2 && Fault(kGraphsStall)) Nap();
      graph->tasks[i]();
    }
  });
  return Result();
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  delete &GraphOf(graph);
  return cudaSuccess;
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable) {
  delete &GraphOf(executable);
  return cudaSuccess;
}
}

}  // namespace rankherd::simulated_gpu
