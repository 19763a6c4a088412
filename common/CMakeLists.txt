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
  SOURCES actor_names.cc address.cc agent_link.cc drill.cc exception.cc file.cc framing.cc
          lineage.cc memory_limit.cc oom_watch.cc process.cc python.cc redactor.cc rpc.cc
          socket_link.cc stack.cc status.cc subprocess.cc text.cc tls.cc token.cc trace.cc version.cc
          vitals.cc vitals_page.cc
  USES rankherd_commit rankherd_proto nlohmann_json::nlohmann_json utf8_range::utf8_validity
       absl::absl_check absl::log_initialize absl::statusor absl::symbolize absl::synchronization re2::re2
       absl::flat_hash_map OpenSSL::Crypto Threads::Threads ${CMAKE_DL_LIBS})
target_compile_definitions(rankherd_common PRIVATE RANKHERD_VERSION="${PROJECT_VERSION}")
if(RANKHERD_SANITIZE STREQUAL thread)
  target_sources(rankherd_common PRIVATE ../tests/support/tsan_mutex.cc)
endif()
