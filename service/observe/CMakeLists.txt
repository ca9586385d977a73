find_package(prometheus-cpp CONFIG REQUIRED)

expertd_library(expertd_observe
  SOURCES cache_metrics.cc log.cc metrics.cc
  PUBLIC expertd_scheduler absl::statusor
  PRIVATE expertd_models absl::strings absl::time gRPC::gpr nlohmann_json::nlohmann_json
          prometheus-cpp::core protobuf::libprotobuf spdlog::spdlog)
