expertd_library(expertd_models
  SOURCES decode_rate.cc describe.cc describe_placement.cc experts.cc gpu_layer.cc model.cc
          model_layer.cc model_root.cc model_set.cc planner.cc
  PUBLIC expertd_placement
  PRIVATE expertd_image absl::str_format absl::strings nlohmann_json::nlohmann_json)
