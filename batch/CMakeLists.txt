rankherd_library(
  batch
  SOURCES batch_axes.cc batch_images.cc batch_plan.cc batch_share.cc decode_scheduler.cc
          page_pool.cc recurrent_states.cc scan_plan.cc sequence.cc slot_pool.cc window_pages.cc
  USES rankherd_sharding absl::flat_hash_map)
