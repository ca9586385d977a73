expertd_library(expertd_engine
  SOURCES batch.cc cost.cc id_sampler.cc long_run.cc queue.cc replays.cc workspace.cc
  PUBLIC expertd_device expertd_layer expertd_scheduler absl::flat_hash_map
  PRIVATE expertd_common absl::strings absl::time spdlog::spdlog Threads::Threads)
