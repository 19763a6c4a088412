# A library of its own, so that a new commit costs only the linking.
add_custom_target(
  source_commit
  COMMAND ${CMAKE_COMMAND} -DSOURCE=${PROJECT_SOURCE_DIR} -DOUTPUT=${CMAKE_CURRENT_BINARY_DIR}/commit.cc
          -P ${PROJECT_SOURCE_DIR}/cmake/Commit.cmake
  BYPRODUCTS commit.cc
  VERBATIM)
rankherd_library(commit SOURCES ${CMAKE_CURRENT_BINARY_DIR}/commit.cc)

rankherd_library(
  common
  SOURCES actor_names.cc file.cc json_file.cc log.cc redactor.cc status.cc text.cc variables.cc
          version.cc os/kernel_view.cc os/lineage.cc os/memory_limit.cc os/oom_watch.cc
          os/process.cc os/shared_memory.cc os/socket_link.cc os/stalled_connections.cc
          os/subprocess.cc rpc/address.cc rpc/agent_client.cc rpc/framing.cc rpc/outbox.cc
          rpc/rpc.cc rpc/tls.cc rpc/token.cc
  USES rankherd_commit rankherd_proto nlohmann_json::nlohmann_json utf8_range::utf8_validity
       absl::absl_check absl::log_initialize absl::log_sink_registry absl::statusor
       absl::synchronization absl::flat_hash_map re2::re2 OpenSSL::Crypto Threads::Threads)
# Reading a large file counts as progress, and the runtime implements rankherd/progress.h.
target_link_libraries(rankherd_common PRIVATE rankherd_runtime glog::glog)
target_compile_definitions(rankherd_common PRIVATE RANKHERD_VERSION="${PROJECT_VERSION}")
if(RANKHERD_SANITIZE STREQUAL thread)
  target_sources(rankherd_common PRIVATE ../tests/support/tsan_mutex.cc)
endif()
