// rankherd-doctor is the driver of the test job of `rankherd doctor`. It runs a training step on
// each slot's device, and an all-reduce across all slots.
#include <algorithm>
#include <map>
#include <set>

#include "absl/strings/str_format.h"
#include "actors/doctor.h"
#include "actors/programs.h"
#include "cli/checkup.h"
#include "common/status.h"
#include "common/text.h"
#include "rankherd/driver.h"

namespace rankherd {
namespace {

// These are the limits on a device's gradient error against the CPU. A different summation order
// gives an error of about 1e-6 in fp32, and bf16 on the CPU gives about 0.01.
constexpr double kMaxFp32Error = 1e-3;
constexpr double kMaxBf16Error = 0.05;

using Surveys = std::vector<wire::DeviceSurvey>;

std::string SlotName(const wire::DeviceSurvey& survey) {
  return absl::StrCat(survey.device(), " on ", survey.node());
}

void ReportLibraries(Job& job, const Surveys& surveys) {
  std::map<std::string, std::set<std::string>> nodes_with;
  for (const wire::DeviceSurvey& survey : surveys)
    nodes_with[survey.libraries()].insert(survey.node());
  for (const auto& [libraries, nodes] : nodes_with) {
    job.Say(absl::StrCat(nodes_with.size() == 1 ? kCheckPassed : kCheckFailed,
                         "libraries: ", libraries, " on ", ListSome({nodes.begin(), nodes.end()}),
                         nodes_with.size() == 1 ? "" : "; all nodes must have the same"));
  }
}

void ReportSteps(Job& job, const Surveys& surveys, const std::vector<wire::StepComparison>& steps,
                 bool on_gpus) {
  int64_t passed = 0;
  double fp32 = 0;
  double bf16 = 0;
  for (size_t rank = 0; rank < steps.size(); ++rank) {
    const wire::StepComparison& step = steps[rank];
    if (step.fp32_error() <= kMaxFp32Error && step.bf16_error() <= kMaxBf16Error) {
      ++passed;
      fp32 = std::max(fp32, step.fp32_error());
      bf16 = std::max(bf16, step.bf16_error());
      continue;
    }
    job.Say(
        absl::StrFormat("%straining step: the gradient of %s is off the CPU's by %.1e in fp32 and "
                        "%.1e in bf16; the limits are %g and %g",
                        kCheckFailed, SlotName(surveys[rank]), step.fp32_error(), step.bf16_error(),
                        kMaxFp32Error, kMaxBf16Error));
  }
  if (passed == 0) return;
  job.Say(absl::StrFormat(
      "%straining step: on %s, the gradient is within %.1e of the CPU's in fp32, and %.1e in bf16",
      kCheckPassed, Count(passed, on_gpus ? "GPU" : "CPU slot"), fp32, bf16));
}

void ReportAllReduce(Job& job, const Surveys& surveys,
                     const std::vector<wire::AllReduceTrial>& trials, bool on_gpus) {
  std::vector<std::string> wrong;
  std::set<std::string> nodes;
  std::set<std::string> on_sockets;
  double seconds = 0;
  for (size_t rank = 0; rank < trials.size(); ++rank) {
    nodes.insert(surveys[rank].node());
    if (!trials[rank].right()) wrong.push_back(SlotName(surveys[rank]));
    if (trials[rank].nccl_used_sockets()) on_sockets.insert(surveys[rank].node());
    seconds = std::max(seconds, trials[rank].seconds());
  }
  if (!wrong.empty()) {
    job.Say(absl::StrCat(kCheckFailed, "all-reduce: the sum is wrong at ", ListSome(wrong)));
    return;
  }
  // Bus bandwidth is defined as in nccl-tests: it is the rate on each link of a ring all-reduce.
  const auto ranks = static_cast<double>(trials.size());
  const auto bytes = static_cast<double>(trials.front().bytes());
  job.Say(absl::StrFormat(
      "%sall-reduce: %s among %s on %s through %s takes %.1f ms, a bus bandwidth of %.2f GB/s",
      kCheckPassed, Bytes(bytes), Count(std::ssize(trials), "rank"),
      Count(std::ssize(nodes), "node"), on_gpus ? "NCCL" : "UCC", seconds * 1e3,
      bytes * 2 * (ranks - 1) / ranks / seconds / 1e9));
  if (on_sockets.empty()) return;
  job.Say(absl::StrCat(
      kCheckWarns, "all-reduce: NCCL fell back to sockets on ",
      ListSome({on_sockets.begin(), on_sockets.end()}),
      "; if there is InfiniBand or RoCE, check its ports, libibverbs and NCCL_IB_HCA"));
}

absl::Status RunDoctor(Job& job) {
  RH_ASSIGN(const Gang gang, job.Spawn({.name = std::string(kDoctorGang),
                                        .program = std::string(builtin::kModelWorker)}));
  const bool on_gpus = gang.device() == "cuda";
  RH_ASSIGN(const auto doctors, gang.Create<builtin::Doctor>(gang.name(), {}).Get());
  const wire::Nothing nothing;
  RH_ASSIGN(const Surveys surveys, doctors.Broadcast(builtin::Doctor::kSurvey, nothing).Get());
  ReportLibraries(job, surveys);

  job.SetPhase(0, "training step");
  RH_ASSIGN(const auto steps, doctors.Broadcast(builtin::Doctor::kCompareStep, nothing).Get());
  ReportSteps(job, surveys, steps, on_gpus);

  if (gang.size() == 1) {
    job.Say(absl::StrCat(kCheckSkipped, "all-reduce: it takes two free slots"));
    return absl::OkStatus();
  }
  job.SetPhase(0, "all-reduce");
  RH_TRY(job.CreateGroup(builtin::Doctor::kGroup, gang.members()));
  RH_ASSIGN(const auto trials, doctors.Broadcast(builtin::Doctor::kAllReduce, nothing).Get());
  ReportAllReduce(job, surveys, trials, on_gpus);
  return absl::OkStatus();
}

}  // namespace
}  // namespace rankherd

int main() { return rankherd::RunDriver(rankherd::RunDoctor); }
