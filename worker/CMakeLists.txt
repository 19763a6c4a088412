rankherd_library(
  worker_runtime
  SOURCES runtime/actor_host.cc runtime/worker.cc
  USES rankherd_common)

rankherd_library(
  reward
  SOURCES reward/builtin_rewards.cc reward/python_reward.cc reward/reward_actor.cc
  USES rankherd_common re2::re2)
rankherd_program(rankherd-reward SOURCES reward/main.cc USES rankherd_reward rankherd_worker_runtime)

rankherd_library(
  model
  SOURCES checkpoint/export.cc checkpoint/load.cc checkpoint/saver.cc model/attention_kernel.cc
          model/decoder.cc model/device.cc model/executor.cc model/host_memory.cc
          model/memory_meter.cc model/packed_attention.cc model/parked_weights.cc
          model/target_scores.cc model/weights.cc parallel/block_fetcher.cc parallel/device_mesh.cc
          parallel/digest.cc parallel/gradient_sum.cc parallel/group.cc parallel/pullback.cc
          parallel/resharder.cc parallel/tensor_parallel.cc parallel/weight_sync.cc
  USES rankherd_storage rankherd_collectives)

rankherd_library(
  model_actors
  SOURCES examiner/examiner_actor.cc policy/adamw.cc policy/loss.cc policy/policy_actor.cc
          policy/policy_state.cc rollout/generator.cc rollout/kv_cache.cc rollout/rollout_actor.cc
          rollout/sampler.cc
  USES rankherd_model)
rankherd_program(rankherd-worker SOURCES main.cc USES rankherd_model_actors rankherd_worker_runtime)
