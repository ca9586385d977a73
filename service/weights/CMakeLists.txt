find_package(OpenSSL REQUIRED COMPONENTS Crypto)  # For SHA-256; gRPC depends on it too.

expertd_library(expertd_weights
  SOURCES block_reader.cc checkpoint.cc config.cc converter.cc describe.cc experts.cc family.cc
          fault_guard.cc fingerprint.cc folder.cc json.cc mapped_file.cc model.cc model_layer.cc
          model_options.cc placement.cc planner.cc quantisation.cc safetensors.cc served_matrix.cc
          settings.cc stored_layer.cc stored_matrix.cc weight_files.cc
  PUBLIC expertd_device expertd_ops
  PRIVATE absl::cleanup absl::str_format absl::strings nlohmann_json::nlohmann_json OpenSSL::Crypto)
set_target_properties(expertd_weights PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
set_source_files_properties(model.cc model_layer.cc model_options.cc placement.cc planner.cc
                            PROPERTIES UNITY_GROUP model)
