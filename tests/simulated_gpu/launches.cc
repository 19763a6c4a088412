#include "tests/simulated_gpu/launches.h"

#include <string>
#include <utility>

#include "tests/simulated_gpu/process.h"

namespace rankherd::simulated_gpu {
namespace {

thread_local OperatorScope* innermost_scope = nullptr;

}  // namespace

OperatorScope::OperatorScope() : outer_(std::exchange(innermost_scope, this)) {}
OperatorScope::~OperatorScope() { innermost_scope = outer_; }

OperatorScope* OperatorScope::Launching() {
  return innermost_scope != nullptr && innermost_scope->stream_ != nullptr ? innermost_scope
                                                                           : nullptr;
}

void DropLaunch(const char* kernel, cudaStream_t handle) {
  Stream& stream = Stream::Of(handle, "a kernel launch");
  if (innermost_scope == nullptr)
    Violation(std::string("no operator can give the values of the kernel ") + kernel);
  innermost_scope->stream_ = &stream;
  CountKernel(stream);
}

void CountKernel(Stream& stream) {
  Count(stream.capture() == nullptr ? &Counts::launches : &Counts::captured_kernels);
}

void SubmitKernel(Stream& stream, Task compute) {
  stream.Submit([compute = std::move(compute)] {
    while (Fault(kComputeStalls)) Nap();
    if (Fault(kComputeIsSlow)) usleep(100'000);
    if (ContextError() == cudaSuccess) compute();
  });
}

}  // namespace rankherd::simulated_gpu
