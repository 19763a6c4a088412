// From a job's inputs to a policy that is ready for its next step.
#include "plan/gangs.h"
#include "rankherd/training.h"
#include "training/resume.h"
#include "training/training_loop.h"

namespace rankherd {
namespace {

absl::Status BeginResumed(Job& job, const RunFolder& folder, int step) {
  job.Say(step > 0 ? absl::StrCat("resumed from the checkpoint of step ", step)
                   : "the run folder holds no checkpoint, so training starts from the beginning");
  if (step > 0 || !Exists(folder.model_folder())) return absl::OkStatus();
  RH_ASSIGN(const fs::path earlier, folder.SetAsideResults());
  job.Say("the earlier model, metrics and samples are now in " + earlier.string());
  return absl::OkStatus();
}

// What was restored, as this job's own.
stored::Checkpoint Adopted(stored::Checkpoint state, const Job& job, const Identity& identity) {
  state.clear_files();
  if (state.job() != job.id()) state.set_step_seconds(0);
  state.set_job(job.id());
  *state.mutable_identity() = {identity.begin(), identity.end()};
  return state;
}

}  // namespace

absl::StatusOr<std::unique_ptr<Training>> Training::Start(Job& job) {
  // Whatever can be wrong with the job shows here, before anything is written to the run folder.
  RH_ASSIGN(ReceivedRun received, ReceiveRun(job));
  const v1::JobSpec& unpacked = received.unpacked;
  if (!HasModel(unpacked)) return Invalid("the driver trains a model, and the job has no `model`");
  // Once the job has trained, what it has saved itself comes first.
  const int resume_from = job.attempt().faulted_step == 0 ? received.request.resume_from() : 0;
  RH_ASSIGN(RewardActors reward, StartRewardActor(job, unpacked));
  RH_ASSIGN(const wire::RewardNeeds needs, NeedsOf(reward));
  RH_ASSIGN(JobInputs inputs,
            JobInputs::Load(unpacked, /*fetch_weights=*/true, needs,
                            [&job](const std::string& line) { job.ShowProgress(line); }));
  for (const std::string& notice : inputs.notices()) job.Say("warning: " + notice);
  RH_ASSIGN(const Identity identity, IdentityOf(unpacked, inputs));
  RH_TRY(
      CheckResumable(RunFolder::CheckpointsIn(received.request.folder()), identity, resume_from));

  RH_ASSIGN(std::unique_ptr<ClaimedRun> run, ClaimedRun::Claim(job, std::move(received.request)));
  v1::JobSpec& spec = *run->request.mutable_job();
  RH_ASSIGN(ModelActors models, StartModelActors(job, spec, inputs.model()));
  models.config = inputs.config();
  RH_ASSIGN(stored::Checkpoint state, RestorePolicy(job, run->folder, models.policy,
                                                    PolicyMesh(spec), identity, resume_from));
  if (run->request.resume() && job.attempt().number == 0)
    RH_TRY(BeginResumed(job, run->folder, state.step()));
  RH_ASSIGN(const std::vector<int> saved, run->folder.checkpoints().Steps());
  return std::make_unique<TrainingLoop>(
      TrainingLoop::Parts{.run = std::move(run),
                          .inputs = std::move(inputs),
                          .models = std::move(models),
                          .reward = std::move(reward),
                          .state = Adopted(std::move(state), job, identity),
                          .saved_step = saved.empty() ? 0 : saved.front()});
}

}  // namespace rankherd
