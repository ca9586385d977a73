expertd_library(expertd_base
  SOURCES cgroups.cc cpus.cc descriptors.cc host_bandwidth.cc host_memory.cc spare_buffers.cc
          threads.cc workers.cc
  PUBLIC expertd_common expertd_abi absl::function_ref absl::status absl::statusor absl::str_format absl::strings
  PRIVATE absl::cleanup absl::time spdlog::spdlog Threads::Threads)
