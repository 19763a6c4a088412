rankherd_library(
  common
  SOURCES actor_names.cc address.cc agent_link.cc drill.cc exception.cc file.cc framing.cc
          lineage.cc oom_watch.cc process.cc python.cc rpc.cc socket_link.cc stack.cc status.cc
          subprocess.cc text.cc tls.cc token.cc trace.cc vitals.cc vitals_page.cc
  USES rankherd_proto nlohmann_json::nlohmann_json utf8_range::utf8_validity absl::absl_check
       absl::log_initialize absl::statusor absl::symbolize absl::synchronization re2::re2
       OpenSSL::Crypto Threads::Threads ${CMAKE_DL_LIBS})
target_compile_definitions(rankherd_common PRIVATE RANKHERD_PYTHON="${Python3_EXECUTABLE}"
                                                   RANKHERD_VERSION="${PROJECT_VERSION}")
if(RANKHERD_SANITIZE STREQUAL thread)
  target_sources(rankherd_common PRIVATE ../tests/support/tsan_mutex.cc)
endif()
