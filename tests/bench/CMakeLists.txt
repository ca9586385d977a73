add_executable(bench_in_process EXCLUDE_FROM_ALL native/in_process.cc)
target_link_libraries(bench_in_process PRIVATE expertd_device)

add_executable(bench_shards EXCLUDE_FROM_ALL native/echo.cc native/shards.cc)
expertd_expose_headers(bench_shards PRIVATE)
target_link_libraries(bench_shards PRIVATE expertd_abi expertd_client expertd_test_support
                      absl::flags absl::flags_parse absl::str_format absl::synchronization gRPC::grpc++)
add_dependencies(bench_shards expertd expertd_cpu)

add_executable(bench_cache_policy EXCLUDE_FROM_ALL native/cache_policy.cc)
target_link_libraries(bench_cache_policy PRIVATE expertd_cache_traces nlohmann_json::nlohmann_json)
