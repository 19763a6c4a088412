find_package(GTest CONFIG REQUIRED)

rankherd_library(simulation SOURCES simulation/cluster.cc simulation/controller.cc simulation/job.cc
                 USES rankherd_agent rankherd_controller_core)

rankherd_library(simulated_node SOURCES support/simulated_node.cc USES rankherd_agent)

rankherd_library(host_threads SOURCES support/host_threads.cc)
set_target_properties(rankherd_host_threads PROPERTIES POSITION_INDEPENDENT_CODE ON)

add_subdirectory(simulated_gpu)

# Other test code gains nothing from optimization, and compiles much faster without it.
add_compile_options(-O0)
add_library(test_support INTERFACE)
target_link_libraries(test_support INTERFACE GTest::gmock)
if(RANKHERD_SANITIZE)
  target_compile_definitions(test_support INTERFACE RANKHERD_SANITIZED)
endif()

rankherd_program(
  unit_tests
  SOURCES unit/main.cc unit/batch_images_test.cc unit/batch_plan_test.cc unit/common_test.cc
          unit/controller_test.cc unit/data_folder_test.cc unit/decode_scheduler_test.cc
          unit/error_text_test.cc unit/evidence_test.cc unit/generation_flow_test.cc
          unit/grpo_test.cc unit/job_file_test.cc
          unit/job_settings_test.cc unit/model_files_test.cc unit/node_test.cc unit/pipeline_test.cc
          unit/moves_test.cc unit/placement_test.cc unit/ppo_test.cc unit/queue_test.cc
          unit/redactor_test.cc unit/reward_test.cc unit/sampler_gap_test.cc unit/snapshot_test.cc
          unit/sharding_test.cc unit/shipped_files_test.cc unit/simulation_test.cc
          unit/stalled_connections_test.cc unit/store_test.cc unit/survivors_test.cc
          unit/training_calls_test.cc
  USES test_support rankherd_commands rankherd_gae rankherd_group_advantages rankherd_reward
       rankherd_simulation)

rankherd_program(
  model_tests
  SOURCES unit/main.cc model/doctor_test.cc model/generation_test.cc model/ledger_test.cc
          model/attention_ops_test.cc model/checksums_test.cc model/offload_test.cc model/ops_test.cc
          model/delta_ops_test.cc model/families_test.cc model/sampling_test.cc model/policy_test.cc
          model/slices_test.cc model/training_test.cc model/variants_test.cc
  USES test_support rankherd_host_threads rankherd_job rankherd_model_actors rankherd_group_advantages)

rankherd_program(
  cluster_tests
  SOURCES cluster/main.cc cluster/actors_test.cc cluster/case_journal.cc
          cluster/collectives_test.cc cluster/faults_test.cc
          cluster/gpu_faults_test.cc cluster/jobs_test.cc cluster/large_layouts_test.cc
          cluster/rpc_test.cc cluster/same_answer.cc cluster/scenarios.cc cluster/sharded_rollout_test.cc
          cluster/sharded_training_test.cc cluster/trial.cc
  USES test_support rankherd_commands)

rankherd_program(
  test-worker
  SOURCES cluster/conformance.cc cluster/mishaps.cc cluster/worker.cc
  USES rankherd_model_actors rankherd_host)

rankherd_program(conversation-driver SOURCES support/conversation_driver.cc USES rankherd::rankherd)
rankherd_program(simulated-nodes SOURCES support/simulated_nodes.cc USES rankherd_simulated_node)

foreach(shim faulty_storage slow_storage)
  add_library(${shim} MODULE support/${shim}.cc)
  set_target_properties(${shim} PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
  target_link_libraries(${shim} PRIVATE ${CMAKE_DL_LIBS})
endforeach()

add_dependencies(unit_tests simulated_nvml)

add_custom_target(tests DEPENDS unit_tests model_tests cluster_tests test-worker simulated-nodes
                                conversation-driver faulty_storage slow_storage)

if(RANKHERD_CUDA)
  rankherd_program(gpu_tests SOURCES unit/main.cc gpu/launches_test.cc gpu/nccl_test.cc
                   gpu/simulation_test.cc
                   USES test_support rankherd_model_actors)
  add_dependencies(tests gpu_tests simulated_gpus)
endif()

# A program that is linked to a sanitized library would need the sanitizer too.
if(NOT RANKHERD_SANITIZE)
  include(Examples.cmake)
endif()
