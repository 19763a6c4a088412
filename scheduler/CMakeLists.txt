rankherd_library(scheduler SOURCES placement.cc USES rankherd_common)
