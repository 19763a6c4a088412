rankherd_library(
  controller_core
  SOURCES core.cc diagnosis.cc requests.cc transition.cc views.cc
  USES rankherd_scheduler)

rankherd_library(
  controller
  SOURCES controller.cc http_api.cc service.cc shell.cc
  USES rankherd_controller_core absl::random_random httplib)
