rankherd_library(
  grpo
  SOURCES checkpointer.cc collection.cc guards.cc inputs.cc mesh_calls.cc metrics.cc
          model_actors.cc non_finite.cc prompt_order.cc reporter.cc resume.cc run_folder.cc
          sampler.cc shipped_files.cc step_log.cc step_trace.cc survivors.cc tensorboard.cc
          trainer.cc training_loop.cc validation.cc wandb.cc
  USES rankherd_client rankherd_job_plan rankherd_storage)
rankherd_program(rankherd-grpo SOURCES main.cc USES rankherd_grpo)
rankherd_program(rankherd-doctor SOURCES doctor_main.cc USES rankherd_client)
