expertd_library(expertd_device
  SOURCES device.cc module.cc staging.cc
  PUBLIC expertd_base expertd_ops
  PRIVATE absl::strings spdlog::spdlog ${CMAKE_DL_LIBS})
