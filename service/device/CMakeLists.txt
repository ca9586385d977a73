expertd_library(expertd_device
  SOURCES device.cc gpu_rates.cc staging.cc
  PUBLIC expertd_base expertd_layer
  PRIVATE absl::strings spdlog::spdlog)
