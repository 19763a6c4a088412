rankherd_library(
  rl
  SOURCES accuracy.cc aggregation.cc group_choice.cc group_pipeline.cc learning_monitor.cc metrics.cc
          recipe.cc reporter.cc sample_collector.cc sample_lines.cc validation.cc
  USES rankherd::rankherd)
