// Routes answers the controller's HTTP requests. docs/monitoring.md#routes lists the routes.
#pragma once

#include <string>

#include "controller/http/http_server.h"
#include "controller/shell.h"
#include "results/run_summary.h"

namespace rankherd {

// All routes are read-only, so the view key gives access to every route that the token does.
class Routes {
 public:
  Routes(ControllerShell& shell, std::string token, std::string view_key,
         SettingsReader read_settings)
      : shell_(shell),
        token_(std::move(token)),
        view_key_(std::move(view_key)),
        read_settings_(read_settings) {}

  HttpResponse Answer(const HttpRequest& request) const;

 private:
  absl::StatusOr<HttpResponse> Route(const HttpRequest& request) const;
  absl::StatusOr<HttpResponse> JobDetail(const std::string& job) const;
  absl::StatusOr<HttpResponse> JobLog(const std::string& job, const HttpRequest& request) const;

  ControllerShell& shell_;
  const std::string token_;
  const std::string view_key_;
  const SettingsReader read_settings_;
};

}  // namespace rankherd
