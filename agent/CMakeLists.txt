rankherd_library(
  agent
  SOURCES agent.cc gpus.cc kernel_view.cc log_store.cc node.cc reachability.cc session.cc
          supervised_process.cc vitals_reader.cc
  USES rankherd_common ${CMAKE_DL_LIBS})
rankherd_program(rankherd-sweeper SOURCES sweeper.cc USES rankherd_common)
