expertd_library(expertd_device
  SOURCES batch.cc batch_times.cc cost.cc device.cc long_run.cc workspace.cc host_memory.cc id_sampler.cc module.cc queue.cc replays.cc
          scheduler.cc spare_buffers.cc staging.cc streamer.cc walker.cc
  PUBLIC expertd_layer absl::flat_hash_map absl::function_ref absl::status absl::statusor
  PRIVATE expertd_ring absl::cleanup absl::strings absl::time spdlog::spdlog Threads::Threads
          ${CMAKE_DL_LIBS})
