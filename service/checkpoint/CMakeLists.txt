find_package(OpenSSL REQUIRED COMPONENTS Crypto)  # For SHA-256; gRPC depends on it too.

expertd_library(expertd_checkpoint
  SOURCES checkpoint.cc family.cc fingerprint.cc layer_kinds.cc setting_reader.cc settings.cc
          stored_layer.cc

          files/config.cc files/fault_guard.cc files/folder.cc files/hub_cache.cc files/json.cc
          files/mapped_file.cc files/safetensors.cc files/weight_files.cc

          formats/block_reader.cc formats/converter.cc formats/dequantise.cc formats/encoding.cc
          formats/matrix_finder.cc formats/quantisation.cc formats/quantise.cc
          formats/served_expert.cc formats/stored_matrix.cc formats/unpack.cc
  PUBLIC expertd_base expertd_layer
  PRIVATE absl::cleanup absl::str_format absl::strings nlohmann_json::nlohmann_json OpenSSL::Crypto)
# Every weight of a model may pass through these.
set_source_files_properties(formats/dequantise.cc formats/quantise.cc formats/unpack.cc
  PROPERTIES COMPILE_OPTIONS "-O3;-ffp-contract=off;-fno-trapping-math" SKIP_PRECOMPILE_HEADERS ON)
