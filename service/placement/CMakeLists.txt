expertd_library(expertd_placement
  SOURCES budget.cc model_options.cc placement.cc streaming.cc
  PUBLIC expertd_checkpoint expertd_engine
  PRIVATE absl::strings)
