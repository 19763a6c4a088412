rankherd_library(
  batch
  SOURCES batch_axes.cc batch_images.cc batch_plan.cc batch_share.cc decode_scheduler.cc
  USES rankherd_sharding)
