rankherd_library(gae SOURCES gae.cc USES rankherd_rl)
rankherd_program(rankherd-ppo SOURCES main.cc metrics.cc USES rankherd_gae)
