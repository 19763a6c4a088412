// This is the only file that nvcc compiles. It gives each kernel its entry point on a GPU.
#include "worker/ops/gpu/kernels.h"

namespace rankherd::gpu {

struct DeviceThread {
  RH_DEVICE void Sync() const { __syncthreads(); }
  template <class T>
  RH_DEVICE T Xor(T value, int mask) const {
    return __shfl_xor_sync(0xffffffff, value, mask);
  }

  int block;
  int index;
  int count;
  double* shared;
};

template <class Body>
__global__ void __launch_bounds__(kMaxThreads) Entry(const __grid_constant__ Body body) {
  __shared__ double shared[kSharedWords];
  body.Run(DeviceThread{static_cast<int>(blockIdx.x), static_cast<int>(threadIdx.x),
                        static_cast<int>(blockDim.x), shared});
}

int EnqueueOnStream(const Kernel& kernel, Grid grid, void* stream) {
  return std::visit(
      [&]<class Body>(Body body) -> int {
        void* arguments = &body;
        return cudaLaunchKernel(&Entry<Body>, grid.blocks, grid.threads, &arguments, 0,
                                static_cast<cudaStream_t>(stream));
      },
      kernel);
}

}  // namespace rankherd::gpu
