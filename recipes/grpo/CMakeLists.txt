rankherd_library(group_advantages SOURCES advantage.cc USES rankherd_rl)
rankherd_program(rankherd-grpo SOURCES main.cc USES rankherd_group_advantages)
