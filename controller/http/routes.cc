#include "controller/http/routes.h"

#include "absl/strings/numbers.h"
#include "absl/strings/strip.h"
#include "common/rpc/token.h"
#include "common/status.h"
#include "common/text.h"
#include "controller/core/views.h"
#include "controller/http/assets.h"
#include "controller/http/metrics.h"

namespace rankherd {
namespace {

HttpResponse Text(int status, std::string_view line) {
  return {status, "text/plain; charset=utf-8", absl::StrCat(line, "\n")};
}

HttpResponse Json(const google::protobuf::Message& message) {
  return {200, "application/json", ToJson(message) + "\n"};
}

std::string Parameter(const HttpRequest& request, const std::string& name) {
  const auto found = request.query.find(name);
  return found == request.query.end() ? "" : ValidUtf8(found->second);
}

std::optional<HttpResponse> Asset(std::string_view path) {
  if (path == "/") path = "/assets/index.html";
  const std::optional<std::string_view> contents =
      absl::ConsumePrefix(&path, "/assets/") ? FindAsset(path) : std::nullopt;
  if (!contents) return std::nullopt;
  const std::string_view type = path.ends_with(".js")    ? "text/javascript"
                                : path.ends_with(".css") ? "text/css"
                                : path.ends_with(".svg") ? "image/svg+xml"
                                                         : "text/html";
  return HttpResponse{200, absl::StrCat(type, "; charset=utf-8"), std::string(*contents)};
}

int HttpStatusOf(const absl::Status& failure) {
  if (absl::IsUnauthenticated(failure)) return 401;
  if (absl::IsNotFound(failure)) return 404;
  return absl::IsInvalidArgument(failure) ? 400 : 503;
}

}  // namespace

HttpResponse Routes::Answer(const HttpRequest& request) const {
  absl::StatusOr<HttpResponse> routed = Route(request);
  HttpResponse response = routed.ok()
                              ? *std::move(routed)
                              : Text(HttpStatusOf(routed.status()), routed.status().message());
  // The dashboard shows text that jobs have written. These headers ensure that such text could not
  // run scripts or load anything from elsewhere, even if a bug treated it as HTML.
  response.headers.insert(
      {{"Content-Security-Policy",
        "default-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"},
       {"X-Content-Type-Options", "nosniff"},
       {"Referrer-Policy", "no-referrer"},
       {"Cache-Control", "no-store"}});
  if (response.status == 401) response.headers["WWW-Authenticate"] = "Bearer";
  return response;
}

absl::StatusOr<HttpResponse> Routes::Route(const HttpRequest& request) const {
  std::string_view path = request.path;
  if (path == "/healthz") return Text(200, "ok");
  if (std::optional<HttpResponse> asset = Asset(path)) return *std::move(asset);
  if (!Authorizes(request.authorization, token_) && !Authorizes(request.authorization, view_key_))
    return absl::UnauthenticatedError("send the header 'Authorization: Bearer TOKEN'");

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
