#include "controller/http/site.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/strip.h"
#include "common/rpc/token.h"
#include "common/text.h"
#include "controller/http/assets.h"

namespace rankherd {
namespace {

HttpResponse Text(int status, std::string_view line) {
  return {status, "text/plain; charset=utf-8", absl::StrCat(line, "\n")};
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

absl::StatusOr<HttpResponse> Guarded(const HttpRequest& request, const Site& site,
                                     absl::FunctionRef<absl::StatusOr<HttpResponse>()> route) {
  if (request.path == "/healthz") return Text(200, "ok");
  if (std::optional<HttpResponse> asset = Asset(request.path)) {
    if (asset->type.starts_with("text/html"))
      absl::StrReplaceAll({{"HOME", site.home}}, &asset->body);
    return *std::move(asset);
  }
  if (std::ranges::none_of(site.keys,
                           [&](auto key) { return Authorizes(request.authorization, key); }))
    return absl::UnauthenticatedError("send the header 'Authorization: Bearer TOKEN'");
  return route();
}

}  // namespace

std::string Parameter(const HttpRequest& request, const std::string& name) {
  const auto found = request.query.find(name);
  return found == request.query.end() ? "" : ValidUtf8(found->second);
}

HttpResponse AnswerOnSite(const HttpRequest& request, const Site& site,
                          absl::FunctionRef<absl::StatusOr<HttpResponse>()> route) {
  absl::StatusOr<HttpResponse> routed = Guarded(request, site, route);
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

}  // namespace rankherd
