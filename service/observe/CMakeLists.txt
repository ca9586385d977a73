find_package(prometheus-cpp CONFIG REQUIRED)

expertd_library(expertd_observe
  SOURCES log.cc metrics.cc
  PUBLIC expertd_scheduler absl::statusor
  PRIVATE absl::strings absl::time gRPC::gpr nlohmann_json::nlohmann_json prometheus-cpp::pull
          protobuf::libprotobuf spdlog::spdlog)
