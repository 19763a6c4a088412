rankherd_library(
  training
  SOURCES call_checks.cc checkpointer.cc claimed_run.cc identity.cc inputs.cc job_run.cc
          loaded_data.cc mesh_calls.cc model_actors.cc non_finite.cc pinned_files.cc pinned_model.cc
          prompt_order.cc resume.cc reward_role.cc rollout_role.cc run_folder.cc run_history.cc
          scoring_roles.cc set_aside.cc shipped_files.cc start.cc start_requests.cc step_lines.cc
          step_log.cc step_report.cc step_state.cc step_trace.cc survivors.cc tensorboard.cc
          training_loop.cc wandb.cc
  USES rankherd_client rankherd_job_plan rankherd_storage)
rankherd_program(rankherd-rescue SOURCES rescuer.cc USES rankherd_training)
