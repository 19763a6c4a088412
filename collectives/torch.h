// Include this header to use LibTorch's tensors. <torch/torch.h> takes twice as long to compile.
//
// c10 and glog define the macros LOG and CHECK, and Abseil may too. This project uses none of them,
// so this header may come anywhere in the order of includes.
#pragma once

#include <ATen/ATen.h>  // IWYU pragma: export
