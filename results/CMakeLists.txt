rankherd_library(
  results
  UNITS 1
  SOURCES curves.cc run_summary.cc samples.cc step_file.cc
  USES rankherd_common)
