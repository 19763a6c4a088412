// The one way to include LibTorch's tensors. <torch/torch.h> takes twice as long to compile.
//
// c10 and glog define LOG and CHECK, and so may Abseil. This project uses none of those macros, so
// this header may come anywhere in the order of includes.
#pragma once

#include <ATen/ATen.h>  // IWYU pragma: export
