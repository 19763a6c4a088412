rankherd_library(
  storage
  SOURCES adapter_folder.cc checkpoint.cc checkpoint_reader.cc checkpoint_writer.cc checksum.cc
          model_folder.cc safetensors.cc snapshot.cc trained_model.cc weight_files.cc
  USES rankherd_models absl::crc32c)
