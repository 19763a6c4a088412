rankherd_library(
  job_plan
  SOURCES drills.cc job_file.cc job_schema.cc job_yaml.cc settings.cc
  USES rankherd_common re2::re2 yaml-cpp::yaml-cpp)

rankherd_library(
  model_plan
  SOURCES batch_plan.cc json_file.cc model_config.cc rope.cc weight_files.cc weight_layout.cc
  USES rankherd_common)
