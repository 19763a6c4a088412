#include "bindings/driver.h"

#include "absl/strings/ascii.h"
#include "bindings/futures.h"
#include "bindings/training.h"
#include "bindings/unread_calls.h"
#include "bindings/worker.h"
#include "common/text.h"
#include "rankherd/progress.h"
#include "runtime/agent_link.h"
#include "training/start.h"

namespace rankherd {

struct internal::GangParts {
  static GangChannel& ChannelOf(const Gang& gang) { return *gang.channel_; }
};

namespace {

// Exactly one of `steps` and `training` is set. DriveInPython() owns it, and only the main thread
// may use it.
struct PythonJob {
  RunInfo& info() const { return steps != nullptr ? static_cast<RunInfo&>(*steps) : *training; }

  Job* job;
  const wire::RunRequest request;
  JobRun* steps = nullptr;
  Training* training = nullptr;
};

// Sends one message to each of the ranks from `first_rank` on. An empty `method` creates the
// actors.
BoundFuture SendMessages(const Gang& gang, std::string_view method, int first_rank,
                         const nb::list& messages, bool to_all) {
  internal::CallBatch batch = {.role = gang.name(),
                               .name = method.empty() ? kPythonActorType : method,
                               .create = method.empty(),
                               .first_rank = first_rank};
  // Ranks that get the same object share one payload.
  std::map<PyObject*, internal::Payload> payloads;
  for (const nb::handle message : messages) {
    internal::Payload& payload = payloads[message.ptr()];
    if (payload == nullptr) payload = std::make_shared<const std::string>(PayloadOf(message));
    batch.payloads.push_back(payload);
  }
  using internal::Callees;
  const Callees callees = to_all                 ? Callees::kAllRanks
                          : messages.size() == 1 ? Callees::kOneRank
                                                 : Callees::kSomeRanks;
  return WatchCall(internal::GangParts::ChannelOf(gang).Send(batch, callees), batch.payloads);
}

// Returns the job's drills, the attempt and the run's settings as JSON.
std::string DescribeJob(const PythonJob& self) {
  const Attempt& attempt = self.job->attempt();
  Metrics drills = Metrics::array();
  for (const wire::Drill& drill : self.request.drills()) {
    if (drill.step() <= attempt.faulted_step) continue;
    drills.push_back({{"kind", absl::AsciiStrToLower(wire::Drill::Kind_Name(drill.kind()))},
                      {"role", drill.role()},
                      {"rank", drill.rank()},
                      {"step", drill.step()}});
  }
  return Metrics{
      {"id", self.job->id()},
      {"attempt", attempt.number},
      {"last_error", attempt.last_error ? Metrics::parse(ToJson(*attempt.last_error)) : nullptr},
      {"finished_steps", AgentLink::Current()->assignment().finished_steps()},
      {"drills", drills},
      {"settings", Metrics::parse(ToJson(self.info().spec()))},
      {"arguments", self.info().arguments()},
      {"folder", self.info().folder().string()},
      {"resumes", self.info().resumes()}}
      .dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
}

// The driver's file is imported before the run folder is claimed or a model is loaded, so that a
// mistake in that file is reported at once and changes nothing.
absl::StatusOr<PythonJob> OpenForPython(Job& job, nb::handle host) {
  RH_ASSIGN(ReceivedRun received, ReceiveRun(job));
  {
    const DeclaredWait wait(DeclaredWait::Limit::kStartup,
                            "importing " + received.request.job().driver());
    const std::string spec = received.request.job().SerializeAsString();
    RH_TRY(InPython([&] {
      host.attr("load")(received.resolved.driver(), received.files.copies().string(),
                        nb::bytes(spec.data(), spec.size()));
    }));
  }
  PythonJob bound = {.job = &job, .request = received.request};
  if (received.resolved.model().empty()) {
    RH_ASSIGN(auto steps, OpenJobRun(job, std::move(received)));
    bound.steps = steps.release();
  } else {
    RH_ASSIGN(auto training, StartTraining(job, std::move(received)));
    bound.training = training.release();
  }
  return bound;
}

// Does for a worker what ReceiveRun() has done for the driver, and returns the function to import.
std::string ResolveDriverHere(const nb::bytes& serialized_spec, const std::string& copies) {
  v1::JobSpec spec;
  std::ignore = spec.ParseFromString(PayloadOf(serialized_spec));
  const nb::gil_scoped_release release;
  const PinnedFiles files = ValueOrThrow(PinnedFiles::Open(fs::path(copies).parent_path()));
  return ValueOrThrow(files.Resolve(spec, AgentLink::Current()->assignment().scratch_folder()))
      .driver();
}

}  // namespace

void BindDriver(nb::module_& module) {
  module.def("resolve_driver", ResolveDriverHere);
  nb::class_<Gang>(module, "Gang").def_prop_ro("size", &Gang::size).def("send", SendMessages);

  using Members = std::vector<std::pair<std::string, int>>;
  nb::class_<PythonJob>(module, "Job")
      .def("describe", DescribeJob)
      .def("training",
           [](const PythonJob& self) -> std::optional<BoundTraining> {
             if (self.training == nullptr) return std::nullopt;
             return BoundTraining{self.training};
           })
      .def(
          "spawn",
          [](const PythonJob& self, const std::string& name, const std::string& reservation,
             int slots, int slotless, bool spread, std::optional<int> max_restarts) {
            return ValueOrThrow(self.job->Spawn({.name = name,
                                                 .slotless_size = slotless,
                                                 .reservation = reservation,
                                                 .slots = slots,
                                                 .max_restarts = max_restarts,
                                                 .spread = spread}));
          },
          nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg().none(), WithoutGil())
      .def(
          "create_group",
          [](const PythonJob& self, std::string_view name, const Members& ranks) {
            std::vector<GroupMember> members;
            for (const auto& [gang, rank] : ranks) members.push_back({gang, rank});
            ThrowIfError(self.job->CreateGroup(name, members));
          },
          WithoutGil())
      .def(
          "set_phase",
          [](const PythonJob& self, int step, std::string_view phase) {
            self.job->SetPhase(step, phase);
          },
          WithoutGil())
      .def(
          "finish_step",
          [](const PythonJob& self, int step, int total, std::string_view metrics) {
            RequireMainThread();
            ThrowIfError(self.steps->FinishStep(step, total, Metrics::parse(metrics)));
          },
          WithoutGil())
      .def(
          "say", [](const PythonJob& self, std::string_view line) { self.job->Say(line); },
          WithoutGil())
      .def("locate",
           [](const PythonJob& self, std::string_view path) {
             RequireMainThread();
             return self.info().Locate(path).string();
           })
      .def("stop_requested", [](const PythonJob& self) { return self.job->stop_requested(); })
      .def("mark_resumable", [](const PythonJob& self) { self.job->MarkResumable(); })
      .def("report_checkpoint", [](const PythonJob& self) { self.job->ReportCheckpoint(); });
}

absl::Status DriveInPython(Job& job, nb::handle host) {
  const absl::StatusOr<PythonJob> bound = OpenForPython(job, host);
  if (!bound.ok()) return ConcludeFailedStart(job, bound.status());
  const std::unique_ptr<JobRun> steps(bound->steps);
  const std::unique_ptr<Training> training(bound->training);
  absl::Status status = InPython([&] { host.attr("drive")(*bound); });
  if (status.ok()) AwaitWatchedCalls();
  if (status.ok() && steps != nullptr) status = steps->Close();
  return status;
}

}  // namespace rankherd
