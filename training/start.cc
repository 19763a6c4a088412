// This file implements Training::Start(), which checks a job's inputs, starts its actors, and
// restores the trained models so that they are ready for the next step.
#include "training/start.h"

#include <future>

#include "absl/crc/crc32c.h"
#include "common/status.h"
#include "job/gangs.h"
#include "models/trained_parts.h"
#include "rankherd/progress.h"
#include "rankherd/training.h"
#include "runtime/agent_link.h"
#include "training/data/pinned_models.h"
#include "training/recovery/kept_samples.h"
#include "training/recovery/resume.h"
#include "training/run/set_aside.h"
#include "training/training_loop.h"

namespace rankherd {
namespace {

absl::Status BeginResumed(ClaimedRun& run, const stored::Checkpoint& state,
                          const Descriptions& descriptions) {
  run.job.Say(state.step() > 0
                  ? absl::StrCat("resumed from the checkpoint of step ", state.step())
                  : "the run folder holds no checkpoint, so training starts from the beginning");
  // A model file such as the chat template may change on resume. No job key would show that change,
  // so the user is warned here.
  for (const stored::CheckpointFile& file : state.files()) {
    const auto now = descriptions->find(file.name());
    if (now != descriptions->end() &&
        absl::ComputeCrc32c(now->second) != absl::crc32c_t(file.crc32c()))
      run.job.Say(absl::StrCat("warning: ", file.name(), " has changed since step ", state.step()));
  }
  const absl::StatusOr<std::string> moved =
      SetAsideLaterResults(run.folder.path(), state, run.request.resume_from() > 0);
  if (moved.ok() && !moved->empty()) run.job.Say(*moved);
  return StorageFailure(moved.status());
}

absl::Status CheckFolderOnNodes(Job& job, std::string_view key, const std::string& folder) {
  if (!fs::path(folder).is_absolute()) return absl::OkStatus();
  const DeclaredWait wait(DeclaredWait::Limit::kIo, "looking for " + folder);
  if (!Exists(folder))
    return Invalid(key, ": there is no folder ", folder, " on node ", job.node());
  const absl::Status visible = job.CheckVisible(folder);
  return visible.ok() ? visible : Prefixed(key, visible);
}

absl::Status CheckModelsOnNodes(Job& job, const v1::JobSpec& spec) {
  RH_TRY(CheckFolderOnNodes(job, "model", spec.model()));
  for (const RoleSpec& role : ModelRoles(spec))
    RH_TRY(CheckFolderOnNodes(job, role.key + ".model", role.model));
  return absl::OkStatus();
}

// If some weights are frozen, records in `state` where an export of its checkpoint can find them.
void RecordFrozenParts(const v1::JobSpec& spec, const JobInputs& inputs,
                       stored::Checkpoint& state) {
  if (!HasUntrainedTensors(inputs.config())) return;
  *state.mutable_trained() = ModelRoles(spec).front().parts;
  state.mutable_base()->set_name(spec.model());
  state.mutable_base()->set_folder(inputs.model().hub_name().empty() ? spec.model()
                                                                     : inputs.model().folder());
}

// Returns the restored `state`, relabelled with this job's id and identity.
stored::Checkpoint RelabelForJob(stored::Checkpoint state, const Job& job,
                                 const Identity& identity) {
  state.clear_files();
  for (auto& [name, role] : *state.mutable_roles()) role.clear_files();
  if (state.job() != job.id()) state.set_step_seconds(0);
  state.set_job(job.id());
  *state.mutable_identity() = {identity.begin(), identity.end()};
  return state;
}

// Returns the gangs of the model roles. A first driver starts them only when they are asked for,
// after all inputs have been checked. Any later one lets them start while it reads the inputs.
std::future<absl::StatusOr<RoleGangs>> PrepareGangs(Job& job, const v1::JobSpec& spec) {
  const auto spawn = [&job, spec] { return SpawnGangs(job, spec); };
  return std::async(job.attempt().number == 0 ? std::launch::deferred : std::launch::async, spawn);
}

// A run that has a checkpoint of its own no longer needs the one that it started from.
absl::Status CheckStartFrom(Job& job, const std::string& run_folder, const std::string& start_from,
                            const Identity& identity) {
  if (start_from.empty() || job.attempt().number > 0 ||
      !RunFolder::CheckpointsIn(run_folder).Steps().value_or(std::vector<int>()).empty())
    return absl::OkStatus();
  RH_TRY(CheckFolderOnNodes(job, "checkpoint.start_from", start_from));
  return CheckStartingPoint(start_from, identity);
}

// Returns null unless the job has `episode`. Its tools lengthen the prompts, so `options` gets
// them.
absl::StatusOr<std::unique_ptr<ConversationLink>> StartConversations(Job& job,
                                                                     const v1::JobSpec& spec,
                                                                     JobInputs::Options& options) {
  if (!spec.has_episode()) return nullptr;
  RH_ASSIGN(auto conversations, ConversationLink::Start(job, spec, options.copies));
  options.tools_json = conversations->tools_json();
  return conversations;
}

// Lets the host of the episodes, if there is one, drop those that do not belong to `state`.
void RewindEpisodes(ConversationLink* conversations, const stored::Checkpoint& state,
                    bool after_corruption) {
  if (conversations == nullptr) return;
  KeepEpisodesUpTo(after_corruption ? -1 : state.step() + 1,
                   StateOfRole(state, "policy").weight_version(), *conversations);
}

}  // namespace

absl::StatusOr<std::unique_ptr<Training>> StartTraining(Job& job, ReceivedRun received) {
  // All of the job's inputs are checked before ClaimedRun::Claim(), so that an invalid job does not
  // change the run's results.
  v1::JobSpec resolved = received.resolved;
  if (!HasModel(resolved)) return Invalid("the driver trains a model, and the job has no `model`");
  std::future<absl::StatusOr<RoleGangs>> starting = PrepareGangs(job, resolved);
  const fs::path job_folder = JobFolderIn(received.request.folder(), job.id());
  const bool after_corruption = AgentLink::Current()->assignment().after_corruption();
  if (after_corruption) RH_TRY(StorageFailure(KeptSamples::Discard(job_folder)));
  PinnedModels pinned(job_folder, resolved, job.node());
  RH_TRY(pinned.UseSources(resolved));
  RH_TRY(CheckModelsOnNodes(job, resolved));
  pinned.UseAdapter(resolved);
  // A restarted job that has already trained ignores --resume-from, and continues from its own
  // state.
  const bool has_trained = job.attempt().faulted_step > 0;
  const int resume_from = has_trained ? 0 : received.request.resume_from();
  JobInputs::Options options = {.fetch_weights = true,
                                .copies = received.files.copies(),
                                .date = received.files.date(),
                                .downloaded = pinned.Downloaded()};
  const auto show = [&job](const std::string& line) { job.ShowProgress(line); };
  RH_ASSIGN(PythonProcess helper, JobInputs::StartHelper(options.copies, show));
  RH_ASSIGN(RewardActors reward, StartRewardActors(job, resolved, options.copies));
  RH_ASSIGN(options.needs, NeedsOf(reward));
  RH_ASSIGN(auto conversations, StartConversations(job, resolved, options));
  RH_ASSIGN(JobInputs inputs, JobInputs::LoadWith(std::move(helper), resolved, options));
  if (conversations != nullptr) RH_TRY(AttachEpisodes(*conversations, resolved, inputs));
  RH_ASSIGN(OwnFunctions functions, OwnFunctions::Load(resolved, options.copies));
  for (const std::string& notice : inputs.notices()) job.Say("warning: " + notice);
  RH_ASSIGN(const Identity identity, pinned.Pin(resolved, inputs));
  RH_ASSIGN(Descriptions descriptions, ReadJobsDescriptions(job_folder));
  RH_TRY(
      CheckResumable(RunFolder::CheckpointsIn(received.request.folder()), identity, resume_from));
  const std::string start_from = resolved.checkpoint().start_from();
  RH_TRY(CheckStartFrom(job, received.request.folder(), start_from, identity));

  RH_ASSIGN(std::unique_ptr<ClaimedRun> run, ClaimedRun::Claim(job, std::move(received)));
  v1::JobSpec& spec = *run->request.mutable_job();
  pinned.UseAdapter(spec);
  RH_ASSIGN(const RoleGangs gangs, starting.get());
  RH_ASSIGN(ModelActors models,
            StartModelActors(job, spec, gangs, pinned.ForWorkers(spec, inputs), inputs.configs()));
  if (identity.contains(kWeightsChecksum))
    models.trained.front().weights_checksum = identity.at(kWeightsChecksum);
  std::optional<SnapshotPlan> snapshots;
  if (spec.recovery().snapshots()) {
    RH_ASSIGN(snapshots.emplace().catalog, SnapshotCatalog::Gather());
  }
  RH_ASSIGN(wire::FinishedStep restored,
            RestoreModels(job, run->folder, models.trained, snapshots ? &*snapshots : nullptr,
                          resume_from, start_from));
  stored::Checkpoint& state = *restored.mutable_state();
  RecordFrozenParts(spec, inputs, state);
  if (run->request.resume() && !has_trained) RH_TRY(BeginResumed(*run, state, descriptions));
  RH_TRY(run->BeginPeriod(state.step() + 1));
  RewindEpisodes(conversations.get(), state, after_corruption);
  RH_ASSIGN(const std::vector<int> saved, run->folder.checkpoints().Steps());
  return std::make_unique<TrainingLoop>(
      TrainingLoop::Parts{.run = std::move(run),
                          .inputs = std::move(inputs),
                          .models = std::move(models),
                          .reward = std::move(reward),
                          .conversations = std::move(conversations),
                          .functions = std::move(functions),
                          .state = RelabelForJob(std::move(state), job, identity),
                          .report = restored.report(),
                          .snapshots = std::move(snapshots),
                          .saved_step = saved.empty() ? 0 : saved.front(),
                          .descriptions = std::move(descriptions)});
}

absl::StatusOr<std::unique_ptr<Training>> Training::Start(Job& job) {
  absl::StatusOr<ReceivedRun> received = ReceiveRun(job);
  auto training = received.ok() ? StartTraining(job, *std::move(received)) : received.status();
  if (!training.ok()) return ConcludeFailedStart(job, training.status());
  return training;
}

}  // namespace rankherd
