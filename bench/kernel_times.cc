#include "bench/kernel_times.h"

#include <iostream>

#include "absl/strings/str_format.h"
#include "absl/time/clock.h"
#include "worker/memory/device.h"
#include "worker/ops/dispatch.h"
#include "worker/ops/kernel_trials.h"

namespace rankherd {
namespace {

constexpr TrialSizes kSizesOf7B = {.tokens = 8192,
                                   .hidden = 3584,
                                   .intermediate = 18944,
                                   .heads = 28,
                                   .kv_heads = 4,
                                   .head_dim = 128,
                                   .logit_rows = 128,
                                   .vocabulary = 152064,
                                   .page_tokens = 256,
                                   .pages_per_row = 8};

double MicrosecondsOf(const KernelTrial& trial, at::Device device) {
  constexpr int kRuns = 20;
  const auto finish = [&] { at::zeros({}, device).item(); };
  trial.run();
  finish();
  const absl::Time start = absl::Now();
  for (int run = 0; run < kRuns; ++run) trial.run();
  finish();
  return absl::ToDoubleMicroseconds(absl::Now() - start) / kRuns;
}

}  // namespace

int CheckAndTimeKernels(bool tiny) {
  const TrialSizes sizes = tiny ? TrialSizes() : kSizesOf7B;
  if (!at::hasCUDA()) {
    std::cerr << "this benchmark needs a GPU\n";
    return 2;
  }
  const absl::Time start = absl::Now();
  const at::Device device = UseDevice("cuda:0");
  std::cout << "starting CUDA and trying the kernels took " << absl::Now() - start << "\n";
  const gpu::Launcher* kernels = ThisProcessor().gpu_kernels;
  if (kernels == nullptr) return 1;
  std::cout << "The times include the copies that keep a trial's inputs unchanged.\n";
  bool all_agree = true;
  for (const KernelTrial& trial :
       KernelTrials(at::TensorOptions(device).dtype(at::kBFloat16), sizes)) {
    const absl::Status status = CompareWithAten(trial);
    all_agree &= status.ok();
    const double own = MicrosecondsOf(trial, device);
    ThisProcessor().gpu_kernels = nullptr;
    const double by_aten = MicrosecondsOf(trial, device);
    ThisProcessor().gpu_kernels = kernels;
    std::cout << absl::StrFormat("%-28s %9.1f us, %5.2f times as fast as ATen; %s\n", trial.name,
                                 own, by_aten / own, status.ok() ? "it agrees" : status.message())
              << std::flush;
  }
  return all_agree ? 0 : 1;
}

}  // namespace rankherd
