#include "training/training_loop.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "absl/time/clock.h"
#include "common/durations.h"
#include "common/status.h"
#include "common/text.h"
#include "job/estimate/memory_estimate.h"
#include "job/gangs.h"
#include "runtime/agent_link.h"
#include "training/recovery/best_steps.h"
#include "training/roles/step_trace.h"
#include "training/time_limit.h"

namespace rankherd {
namespace {

// Responses in a step report are clipped to this size, which is just below the dashboard's limit.
constexpr size_t kShownTextBytes = 3990;
// A job fails early after this many steps without an update, if the cause is a permanent one.
constexpr int kMaxStepsWithoutUpdate = 3;
constexpr size_t kMaxAlgorithmStateBytes = 1 << 20;

int TotalSteps(const wire::RunRequest& request, int prompts) {
  if (request.evaluates()) return 0;
  const v1::JobSpec& spec = request.job();
  if (spec.has_steps()) return spec.steps();
  const int64_t per_step = spec.data().prompts_per_step();
  const int64_t steps = (int64_t{spec.epochs()} * prompts + per_step - 1) / per_step;
  return static_cast<int>(std::min<int64_t>(steps, std::numeric_limits<int>::max()));
}

std::vector<TrainedRole> TrainedRolesOf(const RoleContext& context, const ModelActors& models,
                                        const stored::Checkpoint& state) {
  std::vector<TrainedRole> roles;
  roles.reserve(models.trained.size());
  for (const TrainedActors& model : models.trained)
    roles.emplace_back(context, model, StateOfRole(state, model.role.name).weight_version());
  return roles;
}

std::unique_ptr<KeptSamples> KeptSamplesOf(const ClaimedRun& run, const stored::Checkpoint& state) {
  const v1::JobSpec& spec = run.request.job();
  if (!HasRollout(spec) || spec.recovery().max_restarts() == 0) return nullptr;
  return std::make_unique<KeptSamples>(
      JobFolderIn(run.folder.path(), run.job.id()), run.job.attempt().number, state.step() + 1,
      StateOfRole(state, "policy").weight_version(), spec.rollout().max_staleness());
}

}  // namespace

TrainingLoop::TrainingLoop(Parts parts)
    : WithRunInfo(std::move(parts.run)),
      job_(run().job),
      log_(run().log),
      models_(std::move(parts.models)),
      reward_(std::move(parts.reward)),
      functions_(std::move(parts.functions)),
      state_(std::move(parts.state)),
      report_(std::move(parts.report)),
      reported_step_(AgentLink::Current()->assignment().finished_steps()),
      algorithm_state_(state_.algorithm_state().empty()
                           ? nlohmann::json()
                           : nlohmann::json::parse(state_.algorithm_state())),
      data_(std::move(parts.inputs), spec(), state_.data()),
      step_(job_, run().request.drills(), TotalSteps(run().request, data_.size(Split::kTrain))),
      gap_(PolicyMesh(spec()), RolloutMesh(spec()),
           ComputesInBf16(spec(), models_.policy().on_gpu)),
      kept_(KeptSamplesOf(run(), state_)),
      routing_(spec().policy().routing_replay() && models_.rollout
                   ? std::make_unique<RoutingLog>(models_.policy().config.choices_per_token(),
                                                  spec().rollout().max_staleness())
                   : nullptr),
      generation_(models_.rollout ? std::make_unique<GenerationService>(*models_.rollout, spec(),
                                                                        models_.policy().on_gpu)
                                  : nullptr),
      context_{job_, spec(),      step_,         run().folder, [this] { MakeRoom(); },
               gap_, kept_.get(), routing_.get()},
      trained_(TrainedRolesOf(context_, models_, state_)),
      policy_(context_, trained_.front(), functions_),
      rewards_(context_, reward_, RewardModels(context_, models_, data_.inputs()), data_),
      checkpointer_(job_, spec(), run().folder, run().history.KeepEveryValues(), models_.trained,
                    parts.saved_step, parts.descriptions),
      lack_of_room_(parts.snapshots ? LackOfRoom(*parts.snapshots, spec(), data_.inputs().configs(),
                                                 models_.policy().on_gpu)
                                    : ""),
      committer_(job_, spec(), models_.trained, std::move(parts.snapshots)),
      descriptions_(std::move(parts.descriptions)) {
  if (HasKlTerm(spec())) {
    reference_.emplace(context_, models_.policy(),
                       HasReference(spec()) ? &models_.frozen.front() : nullptr);
  }
  for (const FrozenActors& model : models_.frozen) {
    if (model.role.kind == RoleSpec::Kind::kFrozen)
      frozen_.try_emplace(model.role.name, context_, models_.policy(), &model);
  }
  if (HasCritic(spec())) critic_.emplace(context_, trained_.back(), models_.policy().config);
  if (parts.conversations != nullptr) {
    episodes_ = std::make_unique<EpisodeRole>(
        context_, std::move(parts.conversations), *generation_,
        static_cast<double>(spec().data().prompts_per_step()) / data_.size(Split::kTrain));
  }
  if (generation_ != nullptr) {
    rollout_ = std::make_unique<RolloutRole>(context_, models_, *generation_, policy_,
                                             data_.inputs(), episodes_.get());
  }
  step_.SetNumber(state_.step());
}

absl::Status TrainingLoop::Run(const Algorithm& algorithm) {
  if (algorithm_.step || !algorithm.step)
    return absl::FailedPreconditionError("Training::Run() is called once, with a step");
  algorithm_ = algorithm;
  return RunSteps();
}

void TrainingLoop::MakeRoom() {
  if (generation_ != nullptr) generation_->MakeRoom();
}

void TrainingLoop::Announce() {
  if (state_.step() < total_steps()) {
    job_.Say(
        absl::StrCat("training for ", Count(total_steps() - state_.step(), "step"), " on ",
                     Count(data_.size(Split::kTrain), IsSupervised(spec()) ? "row" : "prompt")));
  } else if (state_.step() > total_steps()) {
    job_.Say(absl::StrCat("warning: the job ends at step ", total_steps(),
                          ", and the model will be that of step ", state_.step(),
                          "; --resume-from chooses an earlier one"));
  }
  if (job_.attempt().number > 0) return;
  if (const int traced = spec().log().trace_step(); traced > total_steps()) {
    job_.Say(absl::StrCat("warning: log.trace_step is ", traced, ", and the last step is ",
                          total_steps()));
  }
  if (spec().data().has_validation() && !algorithm_.validate)
    job_.Say("warning: the job has data.validation, and its driver does not validate");
}

absl::Status TrainingLoop::RunSteps() {
  RH_TRY(log_.Begin(state_));
  if (!lack_of_room_.empty()) RH_TRY(committer_.GiveUpSnapshots(lack_of_room_));
  if (state_.step() > 0) RH_TRY(Commit());
  Announce();
  if (state_.step() == 0 && spec().validation().before_training() && algorithm_.validate)
    state_.set_unvalidated_metrics(LineOf(WithStep(0, {})));
  RH_ASSIGN(bool goes_on, ValidateIfDue());
  RH_TRY(SaveIfBest());
  while (goes_on && state_.step() < total_steps()) {
    if (MustStop()) return SaveAndStop();
    RH_TRY(MoveIfOffered());
    RH_ASSIGN(goes_on, RunStep());
  }
  return goes_on ? Finish() : SaveAndStop();
}

absl::Duration TrainingLoop::Elapsed() const { return absl::Now() - job_.attempt().job_start; }

double TrainingLoop::Goodput() const {
  return state_.step_seconds() / absl::ToDoubleSeconds(Elapsed());
}

bool TrainingLoop::ValidatesAfter(int step) const {
  const int every = spec().validation().every();
  return algorithm_.validate && spec().data().has_validation() &&
         (step == total_steps() || (every > 0 && step % every == 0));
}

bool TrainingLoop::MustStop() const {
  // The time limit applies only after the job has finished one step. Otherwise a job that is
  // requeued with a short limit would never make progress.
  const bool has_advanced = state_.step_seconds() > 0;
  const absl::Duration next_step =
      longest_step_ +
      (ValidatesAfter(state_.step() + 1) ? longest_validation_ : absl::ZeroDuration());
  return job_.stop_requested() || (has_advanced && spec().has_time_limit() &&
                                   OutOfTime(DurationOf(spec().time_limit()), Elapsed(), next_step,
                                             checkpointer_.longest_save()));
}

bool TrainingLoop::HasUpdated() const {
  return std::ranges::any_of(trained_, [&](const TrainedRole& role) {
    return role.version() != StateOfRole(state_, role.name()).weight_version();
  });
}

absl::Status TrainingLoop::EnterPhase(std::string_view name, std::string_view timing) {
  if (!committer_.busy()) RH_TRY(committer_.Await());
  RH_TRY(checkpointer_.Poll());
  abandoned_ = algorithm_.step && job_.stop_requested() && !HasUpdated();
  if (abandoned_) return absl::CancelledError("the job has been asked to stop");
  // This comes before the training phase, which must be able to finish without the other roles.
  if (name == kTrainPhase && step_.under_way() && !has_checked_) RH_TRY(CheckOtherRoles());
  step_.EnterPhase(name, timing);
  return absl::OkStatus();
}

absl::Status TrainingLoop::StoreAlgorithmState() {
  const std::string text =
      algorithm_state_.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
  if (text.size() > kMaxAlgorithmStateBytes) {
    return absl::OutOfRangeError(absl::StrCat("Training::state() has ",
                                              Bytes(static_cast<double>(text.size())),
                                              " of JSON, and may have 1 MiB"));
  }
  state_.set_algorithm_state(algorithm_state_.is_null() ? "" : text);
  return absl::OkStatus();
}

absl::Status TrainingLoop::CheckOtherRoles() {
  has_checked_ = true;
  std::vector<Future<std::vector<wire::Nothing>>> checks;
  checks.reserve(models_.frozen.size() + 1);
  for (const FrozenActors& model : models_.frozen)
    checks.push_back(model.ranks.Broadcast(builtin::FrozenModel::kCheck, wire::Nothing()));
  if (models_.rollout && !RolloutSharesWeights(spec()))
    checks.push_back(models_.rollout->Broadcast(builtin::Rollout::kCheck, wire::Nothing()));
  RH_TRY(AwaitAll(checks));
  return generation_ == nullptr ? absl::OkStatus() : generation_->CheckIdleReplicas();
}

absl::Status TrainingLoop::AwaitSnapshot() {
  // The controller would let the training phase go on after the loss of a buddy.
  if (committer_.busy()) job_.SetPhase(step_.number(), "snapshot");
  return committer_.Await();
}

absl::Status TrainingLoop::Commit(std::vector<std::string> lines) {
  MakeRoom();
  log_.CopyUnwrittenLinesTo(state_);
  wire::FinishedStep step;
  *step.mutable_state() = state_;
  (*step.mutable_report() = report_).clear_samples();
  const bool is_new = report_.step() > reported_step_;
  reported_step_ = state_.step();
  return committer_.Commit(step, [&job = job_, is_new, report = report_, lines = std::move(lines)] {
    if (is_new) job.FinishStep(report);
    for (const std::string& line : lines) job.Say(line);
  });
}

absl::Status TrainingLoop::MoveIfOffered() {
  AgentLink& link = *AgentLink::Current();
  const std::optional<wire::MoveOffer> offer = link.TakeMoveOffer();
  if (!offer) return absl::OkStatus();
  job_.SetPhase(state_.step(), "move");
  RH_TRY(committer_.Await());
  RH_TRY(offer->needs_checkpoint() || !committer_.takes_snapshots() ? Save()
                                                                    : checkpointer_.AwaitIdle());
  wire::Request request;
  request.set_move(true);
  return link.Ask(request).status();
}

absl::StatusOr<bool> TrainingLoop::RunStep() {
  const int number = state_.step() + 1;
  const TracedActors actors = {spec(), models_, reward_};
  const bool traced = number == spec().log().trace_step();
  if (traced) BeginTrace(actors);
  step_.Begin(number);
  // A drill belongs to its own step, and must not strike while the step before is unfinished.
  if (step_.has_drills()) RH_TRY(AwaitSnapshot());
  has_checked_ = false;
  if (kept_ != nullptr) kept_->BeginStep(number);
  if (routing_ != nullptr) routing_->BeginStep(number);
  if (episodes_ != nullptr) episodes_->BeginStep(number);
  // The peak memory of a validation does not count toward this step.
  if (generation_ != nullptr) generation_->TakePeakBytes();
  job_.SetPhase(number, "step");
  absl::StatusOr<StepResult> result = algorithm_.step(number);
  if (abandoned_ && !result.ok() && !HasUpdated()) return false;
  RH_TRY(result);
  RH_TRY(rewards_.SendDrills());
  if (rollout_ != nullptr) rollout_->EndStep();
  if (!has_checked_) RH_TRY(CheckOtherRoles());
  RH_TRY(gap_.EndStep());
  const absl::Time before_wait = absl::Now();
  RH_TRY(AwaitSnapshot());
  step_.AddSeconds(kSnapshotTiming, absl::ToDoubleSeconds(absl::Now() - before_wait));
  RH_TRY(StoreAlgorithmState());
  const Metrics metrics = FinalizeStep(*result);

  // The log lines are written before the step is committed. After a rollback, surplus lines can be
  // removed, but missing lines could not be produced again. A metrics line that is waiting for
  // validation is committed as part of the step's state.
  log_.AddSamples(number, result->samples, result->few_samples);
  absl::Status failure;
  if (ValidatesAfter(number)) {
    state_.set_unvalidated_metrics(LineOf(metrics));
  } else {
    failure = log_.AddMetrics(metrics);
  }
  std::vector<std::string> warnings;
  if (!result->no_update.empty()) {
    no_update_ = result->no_update;
    no_update_will_last_ = result->no_update_will_last;
    warnings.push_back(absl::StrCat("warning: step ", number, " made no update: ", no_update_));
  }
  for (const std::string& warning : result->warnings) warnings.push_back("warning: " + warning);
  // The step is committed even if writing failed. Its unwritten lines are then part of its state,
  // so the step can still be saved.
  report_ = std::move(result->report);
  RH_TRY(Commit(std::move(warnings)));
  // These errors come after the commit, because the step's other updates may have been applied, and
  // the state of the step before could then not be saved.
  for (TrainedRole& role : trained_) failure.Update(role.EndStep());
  // A failure to write job.yaml is ignored, because the write is retried after the next step.
  if (failure.ok()) run().history.MakeCurrent().IgnoreError();
  if (!result->no_update.empty() && no_update_will_last_ &&
      StepsOfThisJob() >= kMaxStepsWithoutUpdate)
    failure.Update(CheckHasUpdated());
  if (!failure.ok()) RH_TRY(AwaitSnapshot());
  RH_TRY(failure);
  if (traced) RH_TRY(EndTrace(job_, actors, run().folder.trace_file(number)));

  RH_ASSIGN(const bool goes_on, ValidateIfDue());
  if (!goes_on) return false;
  const absl::Time before = absl::Now();
  RH_TRY(SaveIfBest());
  if (!log_.is_behind()) RH_TRY(checkpointer_.SaveIfDue(state_));
  checkpoint_wait_ = absl::Now() - before;
  return true;
}

Metrics TrainingLoop::FinalizeStep(StepResult& result) {
  v1::StepReport& report = result.report;
  Metrics metrics = WithStep(step_.number(), result.metrics);
  metrics.update(step_.End(report));
  const double seconds = metrics["timing_s/step"];
  longest_step_ = std::max(longest_step_, absl::Seconds(seconds));
  state_.set_step(step_.number());
  state_.set_step_seconds(state_.step_seconds() + seconds);
  for (const TrainedRole& role : trained_) {
    stored::RoleState own = StateOfRole(state_, role.name());
    own.set_weight_version(role.version());
    SetStateOfRole(state_, role.name(), std::move(own));
  }
  state_.set_idle_steps(result.no_update.empty() ? 0 : state_.idle_steps() + 1);
  *state_.mutable_data() = data_.position();

  const double throughput = static_cast<double>(result.tokens) / seconds;
  metrics["timing_s/save_checkpoint"] = absl::ToDoubleSeconds(checkpoint_wait_);
  metrics["perf/total_num_tokens"] = result.tokens;
  metrics["perf/throughput"] = throughput / TotalSlots(spec());
  metrics["perf/goodput"] = Goodput();
  if (routing_ != nullptr) metrics["actor/routing_replayed"] = routing_->ReplayedShare();

  if (report.figures().empty()) ShowFirstMetrics(result.metrics, report);
  if (result.tokens > 0) {
    AddFigure(*report.mutable_figures(), "tokens/s", throughput);
    AddFigure(*report.mutable_curves(), "tokens/s", throughput);
  }
  for (v1::StepReport::Sample& sample : *report.mutable_samples()) {
    sample.set_response(Clipped(sample.response(), kShownTextBytes));
    for (v1::StepReport::Sample::Part& part : *sample.mutable_parts())
      part.set_text(Clipped(part.text(), kShownTextBytes));
  }
  eta_.Stamp(step_.number(), total_steps(), absl::Seconds(seconds), report);
  return metrics;
}

absl::StatusOr<bool> TrainingLoop::ValidateIfDue() {
  if (state_.unvalidated_metrics().empty()) return true;
  RH_TRY(AwaitSnapshot());
  Metrics metrics = Metrics::parse(state_.unvalidated_metrics());
  if (algorithm_.validate && spec().data().has_validation()) {
    const absl::Time start = absl::Now();
    job_.SetPhase(state_.step(), "validate");
    const absl::StatusOr<Metrics> results = algorithm_.validate(state_.step());
    // If validation is interrupted, the line is written without its results. The job that resumes
    // this one removes the line and validates again.
    if (abandoned_ && !results.ok()) {
      RH_TRY(log_.AddMetrics(metrics));
      return false;
    }
    RH_TRY(results);
    RH_TRY(StoreAlgorithmState());
    RH_TRY(CheckOtherRoles());
    const absl::Duration taken = absl::Now() - start;
    longest_validation_ = std::max(longest_validation_, taken);
    state_.set_step_seconds(state_.step_seconds() + absl::ToDoubleSeconds(taken));
    metrics.update(WithStep(state_.step(), *results));
    metrics["timing_s/testing"] = absl::ToDoubleSeconds(taken);
    RankAmongBest(*results, spec(), state_);
  }
  RH_TRY(log_.AddMetrics(metrics));
  state_.clear_unvalidated_metrics();
  if (state_.step() > 0) RH_TRY(Commit());
  return true;
}

// The save is awaited. Otherwise a fault could leave the state naming a checkpoint that was never
// written, and the one that it was to replace would still be pruned.
absl::Status TrainingLoop::SaveIfBest() {
  if (!IsAmongBest(state_, state_.step())) return absl::OkStatus();
  RH_TRY(Save());
  job_.Say(absl::StrCat("the best kept checkpoint is ",
                        run().folder.checkpoints().PathOf(state_.best(0).step()).string(),
                        ", with a validation reward of ", state_.best(0).reward()));
  return absl::OkStatus();
}

absl::Status TrainingLoop::Save() {
  job_.SetPhase(state_.step(), "checkpoint");
  RH_TRY(committer_.Await());
  RH_TRY(log_.CatchUp());
  log_.CopyUnwrittenLinesTo(state_);
  return checkpointer_.SaveNow(state_);
}

absl::Status TrainingLoop::SaveAndStop() {
  RH_TRY(Save());
  if (!run().request.evaluates())
    job_.Say(absl::StrCat("stopped after step ", state_.step(), " of ", total_steps(),
                          job_.stop_requested() ? "" : ", for time_limit"));
  log_.Close();
  job_.MarkResumable();
  return absl::OkStatus();
}

int TrainingLoop::StepsOfThisJob() const {
  return state_.step() + 1 - run().history.periods().back().first_step();
}

absl::Status TrainingLoop::CheckHasUpdated() const {
  // A job that adds only a step or two to a run may make no update by chance, so it fails only if
  // the cause is permanent or if the whole run has made no update.
  const int own = StepsOfThisJob();
  const bool job_is_idle = own > 0 && state_.idle_steps() >= own &&
                           (no_update_will_last_ || own >= kMaxStepsWithoutUpdate);
  if (!job_is_idle && state_.idle_steps() < state_.step()) return absl::OkStatus();
  return ToStatus(
      MakeError(v1::Error::REWARD_FAILED,
                absl::StrCat("it has made no update in ", Count(state_.idle_steps(), "step"),
                             no_update_.empty() ? "" : ": ", no_update_),
                "Mend the reward or the task; log.samples shows the responses and their rewards. "
                "The model is as it was, and is not exported."));
}

absl::Status TrainingLoop::Finish() {
  RH_TRY(AwaitSnapshot());
  if (run().request.evaluates()) {
    job_.Say("the responses are in " + (run().folder.path() / kValidationFile).string());
    RH_TRY(run().history.MakeCurrent());
    return log_.CatchUp();
  }
  RH_TRY(CheckHasUpdated());
  RH_TRY(SavesCheckpoints(spec()) ? Save() : log_.CatchUp());
  job_.SetPhase(state_.step(), "export");
  const RunFolder& folder = run().folder;
  // The export needs the model's config and tokenizer files. They are written again in case the
  // user has deleted the job's own folder.
  RH_TRY(folder.CheckOwner());
  RH_TRY(WriteJobsDescriptions(JobFolderIn(folder.path(), job_.id()), descriptions_));
  RH_TRY(trained_.front().Write(folder.model_folder(),
                                spec().policy().has_lora() ? folder.adapter_folder() : fs::path()));
  if (critic_) RH_TRY(trained_.back().Write(folder.critic_folder(), {}));
  if (const int restarts = job_.attempt().number; restarts > 0) {
    job_.Say(absl::StrCat("with ", Count(restarts, "restart"), ", ", std::lround(100 * Goodput()),
                          "% of the job's time went into steps that were kept"));
  }
  log_.Close();
  job_.Say(absl::StrCat("the trained model is in ", folder.model_folder().string(),
                        spec().policy().has_lora()
                            ? ", and its adapters alone in " + folder.adapter_folder().string()
                            : ""));
  return absl::OkStatus();
}

}  // namespace rankherd
