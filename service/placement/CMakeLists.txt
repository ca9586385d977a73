expertd_library(expertd_placement
  SOURCES budget.cc cache_policy.cc cache_slots.cc model_options.cc placement.cc streaming.cc
  PUBLIC expertd_checkpoint expertd_engine
  PRIVATE absl::strings)
