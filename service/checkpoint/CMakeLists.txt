find_package(OpenSSL REQUIRED COMPONENTS Crypto)  # For SHA-256; gRPC depends on it too.

expertd_library(expertd_checkpoint
  SOURCES block_reader.cc checkpoint.cc config.cc converter.cc family.cc fingerprint.cc
          quantisation.cc served_matrix.cc settings.cc stored_layer.cc stored_matrix.cc
          files/fault_guard.cc files/folder.cc files/json.cc files/mapped_file.cc
          files/safetensors.cc files/weight_files.cc
  PUBLIC expertd_base expertd_layer
  PRIVATE absl::cleanup absl::str_format absl::strings nlohmann_json::nlohmann_json OpenSSL::Crypto)
