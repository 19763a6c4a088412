rankherd_library(
  storage
  SOURCES checkpoint.cc checkpoint_reader.cc checksum.cc model_folder.cc safetensors.cc
  USES rankherd_model_plan absl::crc32c)
