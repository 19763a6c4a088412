#include "controller/http/run_routes.h"

#include <algorithm>

#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "common/status.h"
#include "common/text.h"
#include "controller/http/site.h"
#include "results/curves.h"
#include "results/samples.h"

namespace rankherd {
namespace {

constexpr size_t kMaxCurvesAtOnce = 64;

HttpResponse JsonResponse(const ResultJson& body) {
  return {200, "application/json", body.dump(-1, ' ', false, ResultJson::error_handler_t::replace)};
}

absl::StatusOr<std::optional<int>> WholeNumber(const HttpRequest& request, const std::string& name,
                                               int least = 0, int most = INT32_MAX - 1) {
  const std::string text = Parameter(request, name);
  int number = 0;
  if (text.empty()) return std::nullopt;
  if (absl::SimpleAtoi(text, &number) && number >= least && number <= most) return number;
  return Invalid(name, " must be a whole number from ", least, " to ", most);
}

absl::StatusOr<std::optional<double>> RealNumber(const HttpRequest& request,
                                                 const std::string& name) {
  const std::string text = Parameter(request, name);
  double number = 0;
  if (text.empty()) return std::nullopt;
  if (absl::SimpleAtod(text, &number)) return number;
  return Invalid(name, " must be a number");
}

absl::StatusOr<HttpResponse> AnswerWithSamples(const HttpRequest& request, const fs::path& run) {
  SampleQuery query;
  query.validation = request.query.contains("validation");
  RH_ASSIGN(query.step, WholeNumber(request, "step"));
  RH_ASSIGN(query.row, WholeNumber(request, "row"));
  RH_ASSIGN(query.min_reward, RealNumber(request, "min_reward"));
  RH_ASSIGN(query.max_reward, RealNumber(request, "max_reward"));
  RH_ASSIGN(const auto skip, WholeNumber(request, "skip", 0, kMaxSamplesSkipped));
  RH_ASSIGN(const auto limit, WholeNumber(request, "limit", 1, kMaxSamplesAtOnce));
  query.skip = skip.value_or(0);
  query.limit = limit.value_or(query.limit);
  if (request.query.contains("source")) query.source = Parameter(request, "source");
  if (const std::string order = Parameter(request, "order"); !order.empty()) {
    if (order != "best" && order != "worst") return Invalid("order must be best or worst");
    query.order = order == "best" ? SampleQuery::Order::kBest : SampleQuery::Order::kWorst;
  }
  const FoundSamples found = FindSamples(run, query);
  return JsonResponse({{"total", found.total}, {"samples", found.samples}});
}

absl::StatusOr<HttpResponse> AnswerWithCurves(const HttpRequest& request, const fs::path& run) {
  const std::vector<std::string> metrics =
      absl::StrSplit(Parameter(request, "metrics"), '\n', absl::SkipEmpty());
  if (metrics.size() > kMaxCurvesAtOnce)
    return Invalid("a request may ask for ", kMaxCurvesAtOnce, " metrics");
  RH_ASSIGN(const auto stride, WholeNumber(request, "stride", 1));
  return JsonResponse(CurvesOf(run, metrics, stride.value_or(1)));
}

}  // namespace

absl::StatusOr<HttpResponse> AnswerAboutRuns(const HttpRequest& request,
                                             const std::vector<NamedRun>& runs,
                                             SettingsReader read_settings) {
  const std::string id = Parameter(request, "run");
  const auto is_chosen = [&](const NamedRun& run) { return ValidUtf8(run.id) == id; };
  const auto chosen = std::ranges::find_if(runs, is_chosen);
  if (request.path == "/api/runs" && (id.empty() || chosen != runs.end())) {
    ResultJson list = ResultJson::array();
    for (const NamedRun& run : runs) {
      if (id.empty() || is_chosen(run))
        list.emplace_back(SummaryOfRun(run.folder, read_settings))["id"] = ValidUtf8(run.id);
    }
    return JsonResponse(list);
  }
  if (chosen == runs.end()) return absl::NotFoundError("there is no such run");
  if (request.path == "/api/runs/curves") return AnswerWithCurves(request, chosen->folder);
  if (request.path == "/api/runs/samples") return AnswerWithSamples(request, chosen->folder);
  return absl::NotFoundError("there is no such route");
}

}  // namespace rankherd
