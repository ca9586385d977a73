expertd_library(expertd_models
  SOURCES describe.cc experts.cc mappable_layer.cc model.cc model_layer.cc model_root.cc
          model_set.cc planner.cc
  PUBLIC expertd_placement
  PRIVATE absl::strings nlohmann_json::nlohmann_json)
