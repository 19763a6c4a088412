// This is the main program of rankherd-worker, which hosts the actors that need LibTorch.
#include "actors/doctor.h"
#include "actors/frozen_model.h"
#include "actors/rollout.h"
#include "actors/trained_model.h"
#include "collectives/device.h"
#include "rankherd/actor.h"
#include "worker/doctor/doctor_actor.h"
#include "worker/frozen/frozen_actor.h"
#include "worker/rollout/rollout_actor.h"
#include "worker/trained/survivor_actor.h"
#include "worker/trained/trained_actor.h"

namespace rankherd {
namespace {

ActorRegistry ModelActors() {
  using builtin::Doctor, builtin::TrainedModel, builtin::FrozenModel, builtin::Rollout,
      builtin::Survivor;
  ActorRegistry registry;
  registry.Add<TrainedModel>(&TrainedActor::Create)
      .On(TrainedModel::kLogProbs, &TrainedActor::LogProbs)
      .On(TrainedModel::kValues, &TrainedActor::LogProbs)
      .On(TrainedModel::kBackward, &TrainedActor::Backward)
      .On(TrainedModel::kScale, &TrainedActor::Scale)
      .On(TrainedModel::kUpdate, &TrainedActor::Update)
      .On(TrainedModel::kSendWeights, &TrainedActor::SendWeights)
      .On(TrainedModel::kExport, &TrainedActor::Export)
      .On(TrainedModel::kSave, &TrainedActor::Save)
      .On(TrainedModel::kSaveProgress, &TrainedActor::SaveProgress)
      .On(TrainedModel::kVerify, &TrainedActor::Verify)
      .On(TrainedModel::kRestore, &TrainedActor::Restore)
      .OnDeferred(TrainedModel::kCommit, &TrainedActor::Commit, absl::InfiniteDuration())
      .On(TrainedModel::kHeld, &TrainedActor::Held)
      .On(TrainedModel::kTrace, &TrainedActor::Trace);
  registry.Add<Survivor>(&SurvivorActor::Create)
      .On(Survivor::kDescribe, &SurvivorActor::Describe)
      .On(Survivor::kSave, &SurvivorActor::Save);
  registry.Add<FrozenModel>(&FrozenActor::Create)
      .On(FrozenModel::kLogProbs, &FrozenActor::LogProbs)
      .On(FrozenModel::kScore, &FrozenActor::LogProbs)
      .On(FrozenModel::kCheck, &FrozenActor::Check)
      .On(FrozenModel::kTrace, &FrozenActor::Trace);
  registry.Add<Rollout>(&RolloutActor::Create)
      .On(Rollout::kLoadWeights, &RolloutActor::LoadWeights)
      .On(Rollout::kStep, &RolloutActor::Step)
      .On(Rollout::kRelease, &RolloutActor::Release)
      .On(Rollout::kCheck, &RolloutActor::Check)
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
