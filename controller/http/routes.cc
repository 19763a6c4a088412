#include "controller/http/routes.h"

#include <ranges>

#include "absl/strings/numbers.h"
#include "absl/strings/strip.h"
#include "common/status.h"
#include "common/text.h"
#include "controller/core/views.h"
#include "controller/http/metrics.h"
#include "controller/http/run_routes.h"
#include "controller/http/site.h"

namespace rankherd {
namespace {

// The pages of runs cover this many of the newest jobs.
constexpr size_t kMaxListedJobs = 100;

HttpResponse Json(const google::protobuf::Message& message) {
  return {200, "application/json", ToJson(message) + "\n"};
}

std::vector<NamedRun> RunsOfJobs(const ClusterState& state, const std::string& id) {
  std::vector<NamedRun> runs;
  for (const auto& [number, job] : std::views::reverse(state.jobs)) {
    const std::string& folder = job.submission.run_folder();
    if (!folder.empty() && (id.empty() || id == job.id) && runs.size() < kMaxListedJobs)
      runs.push_back({job.id, folder});
  }
  return runs;
}

}  // namespace

HttpResponse Routes::Answer(const HttpRequest& request) const {
  return AnswerOnSite(request, {.keys = {token_, view_key_}, .home = "cluster"},
                      [&] { return Route(request); });
}

absl::StatusOr<HttpResponse> Routes::Route(const HttpRequest& request) const {
  std::string_view path = request.path;
  if (path.starts_with("/api/runs")) {
    const std::vector<NamedRun> runs = shell_.WithState(
        [&](const ClusterState& state) { return RunsOfJobs(state, Parameter(request, "run")); });
    return AnswerAboutRuns(request, runs, read_settings_);
  }
  wire::StatusRequest asked;
  if (path == "/metrics") {
    asked.set_brief(true);
    RH_ASSIGN(const v1::ClusterStatus status, shell_.Describe(asked));
    return HttpResponse{200, "text/plain; version=0.0.4; charset=utf-8",
                        RenderMetrics(status, shell_.WithState(CollectDetailedMetrics))};
  }
  if (path == "/api/status") {
    asked.set_job(Parameter(request, "job"));
    asked.set_brief(request.query.contains("brief"));
    RH_ASSIGN(const v1::ClusterStatus status, shell_.Describe(asked));
    return Json(status);
  }
  if (!absl::ConsumePrefix(&path, "/api/jobs/"))
    return absl::NotFoundError("there is no such route");
  return absl::ConsumeSuffix(&path, "/log") ? JobLog(ValidUtf8(path), request)
                                            : JobDetail(ValidUtf8(path));
}

absl::StatusOr<HttpResponse> Routes::JobDetail(const std::string& job) const {
  const auto describe = [&](const ClusterState& state) -> absl::StatusOr<v1::JobDetail> {
    RH_ASSIGN(const JobRecord* record, FindJob(state, job));
    return DescribeInDetail(state, *record);
  };
  RH_ASSIGN(const v1::JobDetail detail, shell_.WithState(describe));
  return Json(detail);
}

absl::StatusOr<HttpResponse> Routes::JobLog(const std::string& job,
                                            const HttpRequest& request) const {
  int64_t offset = 0;
  if (request.query.contains("offset") && !absl::SimpleAtoi(Parameter(request, "offset"), &offset))
    return Invalid("offset must be a whole number");
  wire::LogRequest asked;
  asked.set_job(job);
  asked.set_actor(Parameter(request, "actor"));
  asked.set_offset(offset);
  RH_ASSIGN(const wire::LogChunk chunk, shell_.ReadLog(asked));
  return HttpResponse{200,
                      "text/plain; charset=utf-8",
                      chunk.data(),
                      {{"Log-Offset", absl::StrCat(chunk.offset())}}};
}

}  // namespace rankherd
