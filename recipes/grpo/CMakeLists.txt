rankherd_library(objectives SOURCES advantage.cc aggregation.cc group_choice.cc)
rankherd_program(
  rankherd-grpo
  SOURCES group_pipeline.cc learning_monitor.cc main.cc metrics.cc reporter.cc
          sample_collector.cc trainer.cc validation.cc
  USES rankherd_objectives rankherd::rankherd)
