rankherd_library(
  worker_runtime
  SOURCES runtime/actor_host.cc runtime/program.cc runtime/worker.cc
  USES rankherd_client)

rankherd_library(
  reward
  SOURCES reward/builtin_rewards.cc reward/python_reward.cc reward/reward_actor.cc
  USES rankherd_job_plan re2::re2)
rankherd_program(rankherd-reward SOURCES reward/main.cc USES rankherd_reward rankherd_worker_runtime)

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
  SOURCES ops/dispatch.cc ops/paged_attention.cc ops/pointwise.cc ops/product.cc ops/pullback.cc
          ops/softmax.cc
  USES rankherd_kernels_avx2 rankherd_kernels_avx512 absl::function_ref rankherd::libtorch)
target_link_libraries(rankherd_ops PRIVATE OpenMP::OpenMP_CXX)

rankherd_library(
  model
  SOURCES checkpoint/export.cc checkpoint/load.cc checkpoint/saver.cc model/attention_kernel.cc
          model/block_graph.cc model/decoder.cc model/device.cc model/executor.cc model/experts.cc
          model/host_allocator.cc model/host_memory.cc model/image_features.cc model/memory_meter.cc
          model/packed_attention.cc model/parked_weights.cc model/rotary.cc model/stage_pass.cc
          model/target_scores.cc model/vision_tower.cc model/weights.cc parallel/block_fetcher.cc
          parallel/device_mesh.cc parallel/digest.cc parallel/gradient_sum.cc parallel/group.cc
          parallel/resharder.cc parallel/tensor_parallel.cc parallel/weight_sync.cc
  USES rankherd_storage rankherd_collectives rankherd_ops)

rankherd_library(
  model_actors
  SOURCES examiner/examiner_actor.cc policy/adamw.cc policy/loss.cc policy/policy_actor.cc
          policy/policy_state.cc policy/survivor_actor.cc rollout/generator.cc rollout/kv_cache.cc
          rollout/replayer.cc rollout/rollout_actor.cc rollout/runner.cc rollout/sampler.cc
  USES rankherd_model)
rankherd_program(rankherd-worker SOURCES main.cc USES rankherd_model_actors rankherd_worker_runtime)
