// Ties each kernel launch to the ATen operator that made it.
//
// The simulation cannot run LibTorch's device code. It counts a launch and drops it, and
// operators.cc then computes the whole operator on the host, at the same place in the same stream.
#pragma once

#include <cuda_runtime_api.h>

#include "tests/simulated_gpu/stream.h"

namespace rankherd::simulated_gpu {

// Lives on the stack while an operator's CUDA code runs. Operators may call each other.
class OperatorScope {
 public:
  OperatorScope();
  OperatorScope(const OperatorScope&) = delete;
  ~OperatorScope();

  // The innermost operator of this thread, if it has launched a kernel. What that operator computes
  // or copies from then on may depend on the dropped kernel, and is dropped too.
  static OperatorScope* Launching();

  // Notes that the operator has read a result of its kernels on the host, and was given zeros.
  void NoteReadBack() { has_read_back_ = true; }
  bool has_read_back() const { return has_read_back_; }

  // Null if the operator has launched no kernel of its own.
  Stream* stream() const { return stream_; }

 private:
  friend void DropLaunch(const char* kernel, cudaStream_t handle);

  OperatorScope* const outer_;
  Stream* stream_ = nullptr;
  bool has_read_back_ = false;
};

// A launch outside any operator is a violation, since nothing would compute its result.
void DropLaunch(const char* kernel, cudaStream_t handle);

void CountKernel(Stream& stream);

// Runs `compute` in the stream, in place of an operator's kernels.
void SubmitKernel(Stream& stream, Task compute);

}  // namespace rankherd::simulated_gpu
