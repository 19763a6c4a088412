// This file compares rankherd's own GPU kernels with ATen, on the device that will run them.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "collectives/torch.h"

namespace rankherd {

// The default sizes are just wide enough to fill the largest blocks of threads, and to take their
// loops through a second turn, as real models do.
struct TrialSizes {
  int64_t tokens = 19;
  int64_t hidden = 4120;
  int64_t intermediate = 4124;
  int64_t heads = 36;
  int64_t kv_heads = 4;
  int64_t head_dim = 128;
  int64_t logit_rows = 4;
  int64_t vocabulary = 4507;
  int64_t page_tokens = 16;
  int64_t pages_per_row = 3;
};

// A KernelTrial runs one operation on fixed random inputs, with whichever implementation
// ThisProcessor() selects.
struct KernelTrial {
  std::string name;
  // Returns the results, and leaves the inputs as they were.
  std::function<std::vector<at::Tensor>()> run;
};

// Returns trials that between them launch every kernel.
std::vector<KernelTrial> KernelTrials(at::TensorOptions options, const TrialSizes& sizes = {});

// Runs `trial` with the kernels and with ATen. Returns an error that names it if it fails, or if
// its results differ by more than rounding explains. The kernels must be in use.
absl::Status CompareWithAten(const KernelTrial& trial);

}  // namespace rankherd
