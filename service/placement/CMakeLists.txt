expertd_library(expertd_placement
  SOURCES budget.cc model_options.cc placement.cc streaming.cc
  PUBLIC expertd_checkpoint expertd_engine
  PRIVATE absl::strings)
set_target_properties(expertd_placement PROPERTIES UNITY_BUILD ON)
