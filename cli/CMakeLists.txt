rankherd_library(
  commands
  SOURCES console.cc controller_client.cc doctor_command.cc export_command.cc follow.cc
          job_commands.cc local_cluster.cc logs_command.cc plan_command.cc query_commands.cc
          remote_paths.cc render.cc render_error.cc service_commands.cc submission.cc table.cc
  USES rankherd_agent rankherd_controller rankherd_grpo)

rankherd_program(rankherd SOURCES main.cc USES rankherd_commands CLI11::CLI11)
