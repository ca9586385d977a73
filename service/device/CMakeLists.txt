expertd_library(expertd_device
  SOURCES batch.cc batch_times.cc device.cc host_memory.cc id_sampler.cc module.cc queue.cc replays.cc
          scheduler.cc spare_buffers.cc staging.cc streamer.cc walker.cc
  PUBLIC expertd_ops absl::flat_hash_map absl::function_ref absl::status absl::statusor
  PRIVATE expertd_ring absl::cleanup absl::strings absl::time spdlog::spdlog Threads::Threads
          ${CMAKE_DL_LIBS})
