rankherd_library(
  training
  UNITS 3
  SOURCES job_run.cc start.cc step_report.cc step_state.cc training_loop.cc
          conversations/conversation_link.cc conversations/episode_role.cc data/inputs.cc
          data/loaded_data.cc data/pinned_files.cc data/pinned_model.cc data/pinned_models.cc
          data/prompt_order.cc
          recovery/best_steps.cc recovery/checkpointer.cc recovery/committer.cc recovery/identity.cc
          recovery/kept_samples.cc recovery/progress_keeper.cc recovery/resume.cc
          recovery/snapshot_catalog.cc recovery/snapshot_plan.cc recovery/survivors.cc
          roles/begun_samples.cc roles/call_checks.cc roles/critic_role.cc roles/engine_clock.cc
          roles/failure_counts.cc roles/generation_router.cc roles/generation_service.cc
          roles/mesh_calls.cc roles/model_actors.cc roles/non_finite.cc roles/own_functions.cc
          roles/policy_roles.cc roles/reward_models.cc roles/reward_role.cc roles/rollout_role.cc
          roles/routing_log.cc roles/sampler_gap.cc roles/step_trace.cc
          roles/trained_role.cc
          run/claimed_run.cc run/run_folder.cc run/run_history.cc run/set_aside.cc
          run/start_requests.cc run/step_lines.cc run/step_log.cc run/tensorboard.cc run/wandb.cc
  USES rankherd_client rankherd_job rankherd_storage)
rankherd_program(rankherd-rescue SOURCES recovery/rescuer.cc USES rankherd_training)
rankherd_program(rankherd-serve SOURCES conversations/serving_driver.cc USES rankherd_training)
