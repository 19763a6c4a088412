rankherd_library(
  storage
  SOURCES checkpoint.cc checkpoint_reader.cc checksum.cc model_folder.cc safetensors.cc
          weight_files.cc
  USES rankherd_models absl::crc32c)
