rankherd_library(
  collectives
  SOURCES backend.cc collective_group.cc communicator.cc device.cc guard.cc ledger.cc
          ucc_backend.cc watchdog.cc
  USES rankherd_common rankherd::libtorch rankherd::ucc)
if(RANKHERD_CUDA)
  target_sources(rankherd_collectives PRIVATE cuda_event.cc nccl_api.cc nccl_backend.cc
                                              nccl_graph_link.cc nccl_headroom.cc)
  target_link_libraries(rankherd_collectives PUBLIC rankherd::nccl)
endif()
