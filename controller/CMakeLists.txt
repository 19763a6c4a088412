rankherd_library(
  controller_core
  SOURCES core.cc diagnosis/activity.cc diagnosis/diagnosis.cc diagnosis/faults.cc
          diagnosis/mismatch.cc diagnosis/stalls.cc diagnosis/stragglers.cc diagnosis/wait_graph.cc
          history.cc inquest.cc membership.cc records.cc recovery.cc requests.cc rescue.cc
          reseating.cc secrets.cc slots.cc suspects.cc transition.cc views.cc
  USES rankherd_model_plan rankherd_scheduler absl::flat_hash_map)

file(GLOB assets CONFIGURE_DEPENDS dashboard/*)
rankherd_library(assets SOURCES assets.cc)
rankherd_embed(rankherd_assets assets.inc ${assets})

# Apart, since httplib is slow to compile.
rankherd_library(http SOURCES http_server.cc USES rankherd_common httplib)

rankherd_library(
  controller
  SOURCES agent_stream.cc controller.cc error_file.cc metrics.cc routes.cc service.cc shell.cc
          store.cc
  USES rankherd_assets rankherd_controller_core rankherd_http absl::random_random
       prometheus-cpp-core sqlite3)
