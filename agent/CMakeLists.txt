rankherd_library(farewell SOURCES farewell.cc USES rankherd_common)
rankherd_library(
  agent
  SOURCES agent.cc agent_server.cc gpu_leak_checker.cc gpus.cc inspector.cc load_monitor.cc
          log_store.cc node.cc reachability.cc session.cc snapshot_store.cc supervised_process.cc
          supervisor.cc vitals_reader.cc
  USES rankherd_farewell ${CMAKE_DL_LIBS})
rankherd_program(rankherd-sweeper SOURCES sweeper.cc USES rankherd_farewell)
