// This file defines the extension module rankherd._core, which only a job's processes load.
#include "absl/strings/ascii.h"
#include "bindings/driver.h"
#include "bindings/futures.h"
#include "bindings/segments.h"
#include "bindings/training.h"
#include "bindings/worker.h"
#include "rankherd/progress.h"
#include "runtime/agent_link.h"
#include "runtime/drill.h"
#include "runtime/python_stack.h"

namespace rankherd {
namespace {

// Runs this process's part of the job, and returns its exit status.
int RunPythonProgram(nb::handle driver, nb::handle worker) {
  const nb::gil_scoped_release release;
  const AgentLink* const link = AgentLink::OpenAs(AgentLink::Part::kEither);
  if (link == nullptr) return 2;
  if (!link->is_driver()) return ServePythonActors(worker);
  return RunDriver([&](Job& job) { return DriveInPython(job, driver); });
}

void RunDrillNamed(std::string_view name) {
  wire::Drill::Kind kind = wire::Drill::CRASH;
  if (!wire::Drill::Kind_Parse(absl::AsciiStrToUpper(name), &kind)) return;
  Drills drills;
  drills.Add()->set_kind(kind);
  RunDrills(drills, 0);
}

struct BoundWait {
  std::optional<DeclaredWait> wait;
};

void BindProcess(nb::module_& module) {
  module.attr("TORCH_VERSION") = RANKHERD_TORCH_VERSION;
  module.def("run", RunPythonProgram);
  module.def("node", [] { return AgentLink::Current()->assignment().node(); });
  module.def("run_drill", RunDrillNamed, WithoutGil());
  module.def("report_progress", ReportProgress);
  module.def("watch_thread", WatchPythonThread, WithoutGil());
  module.def("enable_stacks", [](const std::string& own_folder) {
    const PythonStackChannel channel = EnablePythonStacks(own_folder);
    return std::pair(channel.signal, channel.file);
  });
  nb::class_<BoundWait>(module, "Wait")
      .def("__init__",
           [](BoundWait* self, double seconds, std::string_view what) {
             (new (self) BoundWait)->wait.emplace(absl::Seconds(seconds), what);
           })
      .def("__init__",
           [](BoundWait* self, std::string_view what) {
             (new (self) BoundWait)->wait.emplace(DeclaredWait::Limit::kStartup, what);
           })
      .def("end", [](BoundWait& self) { self.wait.reset(); });
}

}  // namespace
}  // namespace rankherd

NB_MODULE(_core, module) {  // NOLINT(performance-unnecessary-value-param)
  rankherd::TranslateStatusErrors();
  rankherd::BindProcess(module);
  rankherd::BindFutures(module);
  rankherd::BindSegments(module);
  rankherd::BindWorker(module);
  rankherd::BindTraining(module);
  rankherd::BindDriver(module);
}
