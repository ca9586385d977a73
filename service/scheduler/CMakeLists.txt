expertd_library(expertd_scheduler
  SOURCES call_predictor.cc scheduler.cc step_trials.cc
  PUBLIC expertd_abi absl::flat_hash_map absl::inlined_vector absl::span absl::status)
