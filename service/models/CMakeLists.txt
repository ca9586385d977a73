expertd_library(expertd_models
  SOURCES assumptions.cc decode_rate.cc describe.cc describe_placement.cc experts.cc gpu_layer.cc
          gpu_shares.cc layer_costs.cc model.cc model_layer.cc model_root.cc model_set.cc planner.cc
          spread_stages.cc
  PUBLIC expertd_placement
  PRIVATE expertd_image absl::str_format absl::strings nlohmann_json::nlohmann_json
          spdlog::spdlog)
