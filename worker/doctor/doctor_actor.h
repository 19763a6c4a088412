// DoctorActor tests one slot's device for `rankherd doctor`. actors/doctor.h has its contract.
#pragma once

#include <filesystem>
#include <memory>

#include "collectives/torch.h"
#include "rankherd/actor.h"
#include "rankherd/wire/doctor.pb.h"
#include "rankherd/wire/trained_model.pb.h"

namespace rankherd {

class DoctorActor final : public Actor {
 public:
  static absl::StatusOr<std::unique_ptr<DoctorActor>> Create(ActorContext& context,
                                                             const wire::Nothing& config);

  absl::StatusOr<wire::DeviceSurvey> Survey(const wire::Nothing& request);
  absl::StatusOr<wire::StepComparison> CompareStep(const wire::Nothing& request);
  absl::StatusOr<wire::AllReduceTrial> AllReduce(const wire::Nothing& request);

 private:
  DoctorActor(ActorContext& context, std::filesystem::path nccl_log);

  ActorContext& context_;
  const at::Device device_;
  const std::filesystem::path nccl_log_;
};

// Computes the gradient of a small random model on `device`, in fp32 and in bf16. Returns the
// relative error of each against fp32 on the CPU.
wire::StepComparison CompareStepWithCpu(at::Device device);

// Returns whether NCCL's log, at level INFO, shows a connection over sockets.
bool NcclUsedSockets(std::string_view log);

}  // namespace rankherd
