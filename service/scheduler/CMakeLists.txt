expertd_library(expertd_scheduler
  SOURCES batch_times.cc call_predictor.cc scheduler.cc
  PUBLIC expertd_abi absl::flat_hash_map absl::inlined_vector absl::span absl::status)
