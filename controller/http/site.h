// This file has what the controller's dashboard shares with that of `rankherd dashboard DIR`: the
// pages' own files, the check of the key, and the headers.
#pragma once

#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "controller/http/http_server.h"

namespace rankherd {

struct Site {
  // A request must present one of these.
  std::vector<std::string_view> keys;
  // The page that the bare address shows, which is "cluster" or "runs".
  std::string_view home;
};

// `route` is called for a request that has a key and asks for none of the pages' files.
HttpResponse AnswerOnSite(const HttpRequest& request, const Site& site,
                          absl::FunctionRef<absl::StatusOr<HttpResponse>()> route);

// Returns the value of a query parameter, or "" if there is none.
std::string Parameter(const HttpRequest& request, const std::string& name);

}  // namespace rankherd
