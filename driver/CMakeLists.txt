rankherd_library(objectives SOURCES advantage.cc aggregation.cc)
rankherd_program(
  rankherd-grpo
  SOURCES collection.cc guards.cc main.cc metrics.cc reporter.cc sampler.cc trainer.cc validation.cc
  USES rankherd_objectives rankherd::rankherd)
