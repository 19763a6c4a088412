rankherd_library(
  job
  UNITS 2
  SOURCES drills.cc job_file.cc job_overrides.cc job_secrets.cc job_yaml.cc lr_schedule.cc
          roles.cc settings.cc wire_settings.cc checks/job_layout.cc checks/job_lora.cc
          checks/job_programs.cc checks/job_recipe.cc checks/job_warnings.cc checks/layout_check.cc
          estimate/memory_estimate.cc estimate/role_memory.cc estimate/tower_memory.cc
          files/data_files.cc files/data_folder.cc files/python_code.cc files/shipped_files.cc
          schema/free_form.cc schema/job_schema.cc schema/key_hints.cc
  USES rankherd_models re2::re2 yaml-cpp::yaml-cpp)
rankherd_embed(rankherd_job settings.inc
               ${PROJECT_SOURCE_DIR}/python/rankherd/_import/settings.yaml)
