rankherd_library(
  reward
  SOURCES reward/builtin_rewards.cc reward/python_reward.cc reward/reward_actor.cc
  USES rankherd_runtime re2::re2)
rankherd_program(rankherd-reward SOURCES reward/main.cc USES rankherd_reward rankherd_host)
rankherd_program(rankherd-conversation SOURCES conversation/conversation_actor.cc
                 conversation/main.cc USES rankherd_host)

# The same source for each instruction set. ops/dispatch.cc chooses among them at run time.
set(avx2_flags -mavx2 -mfma -mtune=haswell)
set(avx512_flags -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma -mtune=icelake-server
                 -mprefer-vector-width=512)
foreach(isa avx2 avx512)
  rankherd_library(kernels_${isa} SOURCES ops/cpu/vectorized.cc)
  target_compile_definitions(rankherd_kernels_${isa} PRIVATE RANKHERD_ISA=${isa})
  target_compile_options(rankherd_kernels_${isa} PRIVATE -O3 -ffp-contract=fast ${${isa}_flags})
endforeach()

# Without OpenMP, at::parallel_for compiles to a plain loop.
find_package(OpenMP REQUIRED COMPONENTS CXX)
rankherd_library(
  ops
  UNITS 2
  SOURCES ops/attention.cc ops/cpu_attention.cc ops/delta_inputs.cc ops/delta_scan.cc
          ops/delta_step.cc ops/dispatch.cc ops/gpu/launch.cc ops/grouped_matmul.cc ops/heads.cc
          ops/kernel_trials.cc ops/low_rank.cc ops/matmul.cc ops/norm.cc ops/paged_attention.cc
          ops/pointwise.cc ops/pullback.cc ops/rows.cc ops/sampling.cc ops/softmax.cc
  USES rankherd_kernels_avx2 rankherd_kernels_avx512 absl::cleanup absl::function_ref absl::status
       rankherd_runtime rankherd::libtorch)
target_link_libraries(rankherd_ops PRIVATE OpenMP::OpenMP_CXX)

if(RANKHERD_CUDA)
  # Machine code for Ampere also runs on Ada. The driver compiles the PTX for any later GPU.
  set(CMAKE_CUDA_ARCHITECTURES 80-real 90 100-real)
  set(CMAKE_CUDA_HOST_COMPILER ${CMAKE_CXX_COMPILER})
  set(CMAKE_CUDA_COMPILER_LAUNCHER ${CMAKE_CXX_COMPILER_LAUNCHER})
  set(CMAKE_CUDA_RUNTIME_LIBRARY None)
  find_program(CMAKE_CUDA_COMPILER nvcc REQUIRED)
  enable_language(CUDA)
  add_library(rankherd_kernels_gpu STATIC ops/gpu/entry.cu)
  set_target_properties(rankherd_kernels_gpu PROPERTIES CUDA_STANDARD 20 UNITY_BUILD OFF)
  target_include_directories(rankherd_kernels_gpu PRIVATE ${PROJECT_SOURCE_DIR})
  target_compile_options(rankherd_kernels_gpu PRIVATE --expt-relaxed-constexpr --compress-mode=size
                                                      --Werror=all-warnings)
  target_link_libraries(rankherd_kernels_gpu PRIVATE CUDA::cudart)
  target_link_libraries(rankherd_ops PRIVATE rankherd_kernels_gpu)
endif()

rankherd_library(
  model
  UNITS 3
  SOURCES checkpoint/adapters.cc checkpoint/export.cc checkpoint/load.cc checkpoint/saver.cc
          checkpoint/snapshotter.cc executor/block_graph.cc
          executor/executor.cc executor/image_features.cc executor/packed_context.cc
          executor/stage_pass.cc layers/attention.cc layers/attention_kernel.cc layers/decoder.cc
          layers/experts.cc layers/gated_delta.cc layers/mlp.cc layers/packed_attention.cc
          layers/packed_recurrence.cc layers/rotary.cc layers/router.cc layers/target_logprobs.cc
          layers/vision_tower.cc memory/device.cc
          memory/host_allocator.cc memory/host_memory.cc memory/memory_meter.cc
          memory/offloaded_weights.cc memory/side_copier.cc memory/stable_buffer.cc
          memory/weight_checksums.cc memory/weights.cc parallel/block_fetcher.cc
          parallel/device_mesh.cc parallel/digest.cc parallel/gradient_sum.cc
          parallel/process_group.cc parallel/replica_check.cc parallel/resharder.cc
          parallel/tensor_parallel.cc parallel/weight_sync.cc
  USES rankherd_storage rankherd_collectives rankherd_ops)

rankherd_library(
  model_actors
  UNITS 2
  SOURCES doctor/doctor_actor.cc trained/adamw.cc trained/loss.cc trained/objectives.cc
          trained/trained_actor.cc trained/trained_state.cc trained/survivor_actor.cc
          rollout/cached_context.cc rollout/chunk_attention.cc rollout/cuda_graph_cache.cc
          rollout/engine.cc rollout/kv_cache.cc rollout/paged_tensors.cc rollout/rollout_actor.cc
          rollout/runner.cc rollout/sampler.cc rollout/token_reports.cc
  USES rankherd_model)
rankherd_program(rankherd-worker SOURCES main.cc USES rankherd_model_actors rankherd_host)
