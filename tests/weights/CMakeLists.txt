expertd_test(weights_test
  SOURCES cache_placement_test.cc changing_files_test.cc loading_test.cc placement_test.cc
          quantised_test.cc refusal_test.cc spread_test.cc weight_files_test.cc
  PRIVATE expertd_npy expertd_test_support expertd_models nlohmann_json::nlohmann_json)
add_dependencies(weights_test expertd_cpu)
if(EXPERTD_SANITIZE)
  target_compile_definitions(weights_test PRIVATE EXPERTD_SANITIZED)
endif()
