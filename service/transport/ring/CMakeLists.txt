expertd_library(expertd_ring_transport
  SOURCES create_ring.cc ring.cc rings.cc
  PUBLIC expertd_handlers
  PRIVATE expertd_proto expertd_ring absl::strings spdlog::spdlog)
