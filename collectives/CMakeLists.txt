rankherd_library(
  collectives
  SOURCES backend.cc communicator.cc guard.cc ledger.cc nccl_api.cc nccl_backend.cc ucc_backend.cc
          watchdog.cc
  USES rankherd_common libtorch ucc $<$<BOOL:${RANKHERD_CUDA}>:nccl>)
