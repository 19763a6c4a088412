rankherd_library(
  model_plan
  SOURCES architectures/decoder.cc architectures/llama.cc architectures/qwen.cc
          architectures/qwen_vl.cc batch_axes.cc batch_images.cc batch_plan.cc batch_share.cc
          block_builder.cc decode_schedule.cc json_file.cc layout_check.cc memory_estimate.cc mesh.cc
          model_config.cc patch_plan.cc pipeline.cc rope.cc route.cc slice.cc tower_layout.cc
          tower_memory.cc weight_files.cc weight_layout.cc weight_names.cc
  USES rankherd_common)

rankherd_library(
  job_plan
  SOURCES data_files.cc data_folder.cc drills.cc free_form.cc job_file.cc job_layout.cc
          job_overrides.cc job_programs.cc job_recipe.cc job_schema.cc job_secrets.cc job_warnings.cc
          job_yaml.cc key_hints.cc schedule.cc settings.cc
  USES rankherd_model_plan re2::re2 yaml-cpp::yaml-cpp)
