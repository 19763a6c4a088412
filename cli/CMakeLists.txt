# This is a library of its own, because httplib is slow to compile.
rankherd_library(chat SOURCES chat.cc USES rankherd_common httplib)

rankherd_library(
  commands
  SOURCES console.cc controller_client.cc default_folder.cc doctor_command.cc export_command.cc
          follow.cc hub_datasets.cc init_command.cc job_commands.cc local_cluster.cc logs_command.cc
          plan_command.cc query_commands.cc remote_paths.cc render.cc render_error.cc
          result_commands.cc resumption.cc
          serve_commands.cc served_model.cc service_commands.cc stall_watch.cc stop_signals.cc
          submission.cc table.cc
  USES rankherd_agent rankherd_chat rankherd_controller rankherd_training)
rankherd_embed(rankherd_commands starter.inc ${CMAKE_CURRENT_SOURCE_DIR}/starter/job.yaml
               ${CMAKE_CURRENT_SOURCE_DIR}/starter/reward.py
               ${PROJECT_SOURCE_DIR}/examples/data/addition.jsonl)

rankherd_program(rankherd SOURCES main.cc USES rankherd_commands CLI11::CLI11)
rankherd_program(rankherd-doctor SOURCES doctor_driver.cc USES rankherd_client)
