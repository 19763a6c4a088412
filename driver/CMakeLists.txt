rankherd_library(
  grpo
  SOURCES advantage.cc inputs.cc metrics.cc model_actors.cc non_finite.cc prompt_order.cc
          run_folder.cc trainer.cc
  USES rankherd_client rankherd_job_plan rankherd_model_plan)
rankherd_program(rankherd-grpo SOURCES main.cc USES rankherd_grpo)
