rankherd_library(
  controller_core
  SOURCES core.cc diagnosis/activity.cc diagnosis/diagnosis.cc diagnosis/faults.cc
          diagnosis/mismatch.cc diagnosis/stalls.cc diagnosis/stragglers.cc diagnosis/wait_graph.cc
          inquest.cc requests.cc slots.cc transition.cc views.cc
  USES rankherd_scheduler absl::flat_hash_map)

rankherd_library(
  controller
  SOURCES controller.cc http_api.cc service.cc shell.cc
  USES rankherd_controller_core absl::random_random httplib)
