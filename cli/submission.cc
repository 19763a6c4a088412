#include "cli/submission.h"

#include <unistd.h>

#include <iostream>
#include <numeric>

#include "cli/hub_datasets.h"
#include "common/actor_names.h"
#include "common/file.h"
#include "common/status.h"
#include "common/text.h"
#include "job/checks/job_programs.h"
#include "job/drills.h"
#include "job/files/python_code.h"
#include "job/gangs.h"
#include "job/job_secrets.h"
#include "job/wire_settings.h"
#include "rankherd/training.h"
#include "runtime/python_process.h"
#include "training/data/inputs.h"
#include "training/run/run_folder.h"

namespace rankherd {
namespace {

void AddMemoryHints(const v1::JobSpec& spec, wire::Submission& submission) {
  const std::string_view sharing = spec.placement() == "colocated"
                                       ? " `placement: separate` gives each role its own device."
                                       : "";
  auto& hints = *submission.mutable_memory_hints();
  for (const RoleSpec& role : ModelRoles(spec)) {
    if (role.kind == RoleSpec::Kind::kReference || role.kind == RoleSpec::Kind::kRollout) continue;
    hints[role.name] = absl::StrCat(
        "Lower ", role.key, ".micro_batch_tokens, ",
        role.is_trained() ? "set policy.activation_checkpointing, " : "", "or shard with ",
        role.key, ".parallel; `rankherd plan` shows what takes the memory.", sharing);
  }
  hints["reference"] = absl::StrCat(
      "Lower reference.micro_batch_tokens; grpo.kl_coef: 0 starts no reference.", sharing);
  hints["rollout"] = absl::StrCat(
      "Lower rollout.memory_fraction, rollout.max_new_tokens or data.max_prompt_tokens.", sharing);
  hints["driver"] = hints["reward"] = "Lower data.prompts_per_step or grpo.samples_per_prompt.";
}

void AddTrainingRules(const v1::JobSpec& spec, wire::Submission::Recovery& rules) {
  rules.set_fragile_phase(kTrainPhase);
  if (spec.has_episode()) rules.add_resident_gangs(kConversationRole);
  rules.set_rescuer("rankherd-rescue");
  rules.set_rescues_after_errors(SavesCheckpoints(spec));
  rules.set_keeps_snapshots(spec.recovery().snapshots());
  // A user's driver that allows no restart may have state that it would lose in a move.
  rules.set_movable(!spec.has_driver() || spec.recovery().max_restarts() > 0);
  rules.set_grows(rules.movable() && spec.recovery().grow());
  // Only the built-in driver's phases may be abandoned, because a user's driver may have more state
  // to save than the policy.
  if (spec.has_driver()) return;
  for (const char* phase : {"sync", "generate", "score", "reference", "values", "validate"})
    rules.add_abandonable_phases(phase);
}

void AddReservations(const v1::JobSpec& spec, wire::Submission& submission) {
  for (const GangPlan& gang : PlanGangs(spec)) {
    wire::Submission::Reservation& reservation = *submission.add_reservations();
    reservation.set_gang(gang.roles.front());
    reservation.set_slots(gang.size);
    reservation.set_together(gang.together);
    reservation.set_holds_state(gang.holds_state);
    if (spec.recovery().shrink())
      reservation.set_shrinks_by(std::lcm(gang.together, gang.least_ranks));
    for (const RoleSpec& role : ModelRoles(spec)) {
      if (std::ranges::count(gang.roles, role.name) > 0)
        (*reservation.mutable_meshes())[role.name] = role.mesh.ToMessage();
    }
  }
  for (const v1::JobSpec::Workers& workers : spec.workers()) {
    wire::Submission::Reservation& reservation = *submission.add_reservations();
    reservation.set_gang(workers.name());
    reservation.set_slots(workers.slots());
    reservation.set_together(workers.ranks_together());
    reservation.set_program(workers.program());
    if (spec.recovery().shrink()) reservation.set_shrinks_by(workers.ranks_together());
  }
}

}  // namespace

void PrintWarnings(const JobFile& job) {
  for (const std::string& warning : job.warnings)
    std::cerr << "warning: " << Printable(warning) << "\n";
}

absl::StatusOr<LoadedJob> LoadJob(const JobArguments& arguments) {
  LoadedJob loaded = {.job = {}, .folder = arguments.out};
  if (arguments.resume) {
    RH_ASSIGN(loaded, LoadResumedJob(arguments));
  } else if (arguments.evaluates) {
    RH_ASSIGN(loaded.job, LoadEvaluationJob(arguments.file, arguments.overrides));
  } else {
    RH_ASSIGN(loaded.job, LoadJobFile(arguments.file, arguments.overrides));
  }
  RH_TRY(FetchDatasets(loaded.job.spec));
  if (loaded.folder.empty()) return loaded;
  const fs::path folder = fs::absolute(loaded.folder);
  loaded.folder = folder.has_filename() ? folder : folder.parent_path();
  if (arguments.evaluates && RunFolder::HoldsRun(loaded.folder))
    return Invalid(loaded.folder, " already holds results; pass another --out");
  RH_TRY(RunFolder::Check(loaded.folder, arguments.resume));
  return loaded;
}

absl::Status CheckPrograms(const v1::JobSpec& spec) {
  for (const auto& [key, path] : ProgramsOf(spec)) {
    std::error_code unreadable;
    if (!Exists(path)) return Invalid(key, ": there is no program ", path, "; has it been built?");
    if (!fs::is_regular_file(path, unreadable) || access(path.c_str(), X_OK) != 0)
      return Invalid(key, ": ", path, " is not a program that can be run",
                     path.ends_with(".py") ? "; name a function in it, as in train.py:main" : "");
  }
  return HasPythonDriver(spec) ? JobInputs::CheckPaths(spec, /*copies=*/"") : absl::OkStatus();
}

absl::StatusOr<wire::RunRequest> RunRequestOf(const LoadedJob& loaded,
                                              const JobArguments& arguments) {
  const JobFile& job = loaded.job;
  wire::RunRequest run;
  *run.mutable_job() = job.spec;
  run.set_job_folder(fs::weakly_canonical(fs::absolute(arguments.file).parent_path()).string());
  run.mutable_written_files()->insert(job.written_files.begin(), job.written_files.end());
  run.set_job_yaml(job.yaml);
  run.mutable_overrides()->Add(job.overrides.begin(), job.overrides.end());
  run.set_knows_history(loaded.knows_history);
  run.set_evaluates(arguments.evaluates);
  run.set_resume(arguments.resume);
  run.set_resume_from(arguments.resume_from);
  for (const std::string& drill : arguments.drills) {
    RH_ASSIGN(*run.add_drills(), ParseDrill(drill, job.spec));
  }
  return run;
}

wire::Submission BareSubmissionOf(const JobFile& job) {
  wire::Submission submission;
  submission.set_name(job.spec.name());
  if (job.spec.device() != "auto") submission.set_device(job.spec.device());
  *submission.mutable_timeouts() = SubmittedTimeouts(job.spec);
  submission.mutable_recovery()->set_max_restarts(job.spec.recovery().max_restarts());
  submission.mutable_env()->insert(job.env.begin(), job.env.end());
  submission.mutable_secrets()->insert(job.secrets.begin(), job.secrets.end());
  return submission;
}

wire::Submission SubmissionOf(const JobFile& job, wire::RunRequest run, const fs::path& folder,
                              bool keep_alive) {
  run.set_folder(folder.string());
  wire::Submission submission = BareSubmissionOf(job);
  submission.set_driver(HasPythonDriver(job.spec) ? "rankherd-python"
                        : job.spec.has_driver()   ? job.spec.driver()
                                                  : "rankherd-" + job.spec.algorithm());
  submission.set_keeps_error_file(!HasModel(job.spec));
  submission.set_argument(run.SerializeAsString());
  submission.set_keep_alive(keep_alive);
  for (const auto& [key, value] : SettingsToShow(job.yaml))
    (*submission.mutable_settings())[ValidUtf8(key)] = ValidUtf8(value);
  submission.set_winds_down(job.spec.has_saves_on_request() ? job.spec.saves_on_request()
                                                            : HasModel(job.spec));
  submission.set_error_file(RunFolder::ErrorsFileIn(folder).string());
  // The canonical path is sent too, so that the controller can tell when two paths name one folder.
  std::error_code unresolved;
  const fs::path real = fs::weakly_canonical(folder, unresolved);
  submission.set_run_folder(folder.string());
  submission.set_real_folder(unresolved ? folder.string() : real.string());
  if (HasModel(job.spec)) {
    AddTrainingRules(job.spec, *submission.mutable_recovery());
    AddMemoryHints(job.spec, submission);
  }
  if (HasPythonDriver(job.spec))
    (*submission.mutable_env())[kJobInterpreterVariable] = job.spec.interpreter();
  submission.set_priority(job.spec.scheduling().priority());
  for (const auto& [name, value] : job.spec.scheduling().labels().fields())
    (*submission.mutable_labels())[name] = value.string_value();
  AddReservations(job.spec, submission);
  return submission;
}

}  // namespace rankherd
