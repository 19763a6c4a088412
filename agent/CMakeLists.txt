rankherd_library(
  agent
  SOURCES agent.cc gpus.cc node.cc supervised_process.cc
  USES rankherd_common ${CMAKE_DL_LIBS})
