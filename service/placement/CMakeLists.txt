expertd_library(expertd_placement
  SOURCES budget.cc cache_placement.cc model_options.cc placement.cc spread.cc
  PUBLIC expertd_cache expertd_checkpoint
  PRIVATE absl::strings)
