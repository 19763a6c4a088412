// This is the main program of rankherd-worker, which hosts the actors that need LibTorch.
#include "actors/doctor.h"
#include "actors/policy.h"
#include "actors/reference.h"
#include "actors/rollout.h"
#include "collectives/device.h"
#include "rankherd/actor.h"
#include "worker/doctor/doctor_actor.h"
#include "worker/policy/policy_actor.h"
#include "worker/policy/survivor_actor.h"
#include "worker/reference/reference_actor.h"
#include "worker/rollout/rollout_actor.h"

namespace rankherd {
namespace {

ActorRegistry ModelActors() {
  using builtin::Doctor, builtin::Policy, builtin::Reference, builtin::Rollout, builtin::Survivor;
  ActorRegistry registry;
  registry.Add<Policy>(&PolicyActor::Create)
      .On(Policy::kLogProbs, &PolicyActor::LogProbs)
      .On(Policy::kBackward, &PolicyActor::Backward)
      .On(Policy::kScale, &PolicyActor::Scale)
      .On(Policy::kUpdate, &PolicyActor::Update)
      .On(Policy::kSendWeights, &PolicyActor::SendWeights)
      .On(Policy::kExport, &PolicyActor::Export)
      .On(Policy::kSave, &PolicyActor::Save)
      .On(Policy::kSaveProgress, &PolicyActor::SaveProgress)
      .On(Policy::kVerify, &PolicyActor::Verify)
      .On(Policy::kRestore, &PolicyActor::Restore)
      .On(Policy::kCommit, &PolicyActor::Commit)
      .On(Policy::kHeld, &PolicyActor::Held)
      .On(Policy::kRefill, &PolicyActor::Refill)
      .On(Policy::kTrace, &PolicyActor::Trace);
  registry.Add<Survivor>(&SurvivorActor::Create)
      .On(Survivor::kDescribe, &SurvivorActor::Describe)
      .On(Survivor::kSave, &SurvivorActor::Save);
  registry.Add<Reference>(&ReferenceActor::Create)
      .On(Reference::kLogProbs, &ReferenceActor::LogProbs)
      .On(Reference::kTrace, &ReferenceActor::Trace);
  registry.Add<Rollout>(&RolloutActor::Create)
      .On(Rollout::kLoadWeights, &RolloutActor::LoadWeights)
      .On(Rollout::kStep, &RolloutActor::Step)
      .On(Rollout::kRelease, &RolloutActor::Release)
      .On(Rollout::kTrace, &RolloutActor::Trace);
  registry.Add<Doctor>(&DoctorActor::Create)
      .On(Doctor::kSurvey, &DoctorActor::Survey)
      .On(Doctor::kCompareStep, &DoctorActor::CompareStep)
      .On(Doctor::kAllReduce, &DoctorActor::AllReduce);
  return registry;
}

}  // namespace
}  // namespace rankherd

int main() {
  rankherd::UnregisterOpenMp();
  return rankherd::RunWorker(rankherd::ModelActors());
}
