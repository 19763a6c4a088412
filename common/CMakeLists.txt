rankherd_library(
  common
  SOURCES address.cc agent_link.cc exception.cc file.cc framing.cc lineage.cc process.cc python.cc
          rpc.cc socket_link.cc status.cc subprocess.cc text.cc token.cc
  USES rankherd_proto nlohmann_json::nlohmann_json utf8_range::utf8_validity absl::absl_check
       absl::failure_signal_handler absl::log_initialize absl::statusor absl::symbolize
       absl::synchronization Threads::Threads)
target_compile_definitions(rankherd_common PRIVATE RANKHERD_PYTHON="${Python3_EXECUTABLE}")
