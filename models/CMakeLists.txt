rankherd_library(
  models
  SOURCES model_config.cc patch_plan.cc rope.cc trained_parts.cc families/decoder.cc families/llama.cc
          families/qwen.cc families/qwen_vl.cc layout/adapter_layout.cc
          layout/block_builder.cc layout/route.cc
          layout/tower_layout.cc layout/weight_layout.cc layout/weight_names.cc
  USES rankherd_batch)
