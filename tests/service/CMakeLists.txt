# Beside the real modules, not among them: no daemon finds it unless a test says where it is.
add_library(expertd_mock MODULE mock_gpu.cc mock_sharing.cc)
expertd_expose_headers(expertd_mock PRIVATE)
target_link_options(expertd_mock PRIVATE LINKER:--build-id)
target_link_libraries(expertd_mock PRIVATE expertd_layer ${CMAKE_DL_LIBS})
expertd_use_precompiled(expertd_mock expertd_headers)
set_target_properties(expertd_mock PROPERTIES
  LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/${EXPERTD_MODULE_DIR}-test)

expertd_library(expertd_service_harness PLAIN
  SOURCES harness.cc
  PUBLIC expertd_client expertd_test_support GTest::gmock
  PRIVATE expertd_grpc)
expertd_test_code(expertd_service_harness)
add_dependencies(expertd_service_harness expertd expertd_cpu expertd_mock)

expertd_test(service_test
  SOURCES inline_test.cc lifetime_test.cc limits_test.cc log_test.cc memory_test.cc parse_test.cc
          requests_test.cc weight_access_test.cc
  PRIVATE expertd_grpc_transport expertd_proto expertd_ring expertd_service_harness ${CMAKE_DL_LIBS})

expertd_test(scheduler_test SOURCES scheduler_test.cc PRIVATE expertd_scheduler)
target_compile_options(scheduler_test PRIVATE -O1)
set_target_properties(scheduler_test PROPERTIES DISABLE_PRECOMPILE_HEADERS ON)
