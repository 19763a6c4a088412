rankherd_library(
  client
  SOURCES connected_gang.cc driver.cc reply_set.cc worker_stream.cc
  USES rankherd_common)
