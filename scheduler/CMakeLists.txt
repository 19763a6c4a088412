rankherd_library(scheduler SOURCES placement.cc queue.cc USES rankherd_common)
