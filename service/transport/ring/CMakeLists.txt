expertd_library(expertd_ring_transport
  SOURCES ring.cc rings.cc
  PUBLIC expertd_handlers
  PRIVATE expertd_proto expertd_ring absl::strings spdlog::spdlog)
set_target_properties(expertd_ring_transport PROPERTIES UNITY_BUILD ON)
