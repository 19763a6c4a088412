rankherd_library(
  batch
  SOURCES batch_axes.cc batch_images.cc batch_plan.cc batch_share.cc decode_scheduler.cc
          page_pool.cc sequence.cc
  USES rankherd_sharding absl::flat_hash_map)
