rankherd_library(
  controller_core
  UNITS 2
  SOURCES core/core.cc core/groups.cc core/history.cc core/inquest.cc core/membership.cc
          core/moves.cc core/records.cc
          core/recovery.cc core/requests.cc core/rescue.cc core/reseating.cc core/secrets.cc
          core/slots.cc core/suspects.cc core/transition.cc core/views.cc diagnosis/activity.cc
          diagnosis/diagnosis.cc diagnosis/faults.cc diagnosis/mismatch.cc diagnosis/stalls.cc
          diagnosis/stragglers.cc diagnosis/wait_graph.cc
  USES rankherd_scheduler rankherd_sharding absl::flat_hash_map)

file(GLOB assets CONFIGURE_DEPENDS http/dashboard/*)
rankherd_library(assets SOURCES http/assets.cc)
rankherd_embed(rankherd_assets assets.inc ${assets}
               ${PROJECT_SOURCE_DIR}/third_party/dygraphs/dygraph.min.js)

# This is a library of its own, because httplib is slow to compile.
rankherd_library(http SOURCES http/http_server.cc USES rankherd_common httplib)

rankherd_library(
  controller
  SOURCES agent_stream.cc controller.cc error_file.cc service.cc shell.cc store.cc
          http/metrics.cc http/routes.cc http/run_routes.cc http/site.cc
  USES rankherd_assets rankherd_controller_core rankherd_http rankherd_results
       absl::random_random prometheus-cpp-core sqlite3)
