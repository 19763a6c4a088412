rankherd_library(
  commands
  SOURCES console.cc controller_client.cc follow.cc job_commands.cc local_cluster.cc
          query_commands.cc render.cc render_error.cc service_commands.cc
  USES rankherd_agent rankherd_controller rankherd_grpo)

rankherd_program(rankherd SOURCES main.cc USES rankherd_commands CLI11::CLI11)
target_compile_definitions(rankherd PRIVATE RANKHERD_VERSION="${PROJECT_VERSION}")
