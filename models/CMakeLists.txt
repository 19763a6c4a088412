rankherd_library(
  models
  SOURCES cache_plan.cc model_config.cc patch_plan.cc rope.cc trained_parts.cc families/decoder.cc
          families/gemma3.cc families/glm4_moe.cc families/llama.cc families/mistral.cc
          families/olmo.cc families/phi3.cc families/qwen.cc families/qwen3_5.cc
          families/qwen_vl.cc families/smollm3.cc layers/attention.cc layers/experts.cc
          layers/gated_delta.cc layers/mlp.cc layout/adapter_layout.cc layout/block_builder.cc
          layout/route.cc layout/tower_layout.cc layout/weight_layout.cc layout/weight_names.cc
  USES rankherd_batch)
