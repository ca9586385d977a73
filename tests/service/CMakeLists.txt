# Beside the real modules, not among them: no daemon finds it unless a test says where it is.
add_library(expertd_mock MODULE mock_gpu.cc)
target_link_libraries(expertd_mock PRIVATE expertd_ops ${CMAKE_DL_LIBS})
set_target_properties(expertd_mock PROPERTIES
  LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/${EXPERTD_MODULE_DIR}-test)

expertd_library(expertd_service_harness
  SOURCES harness.cc
  PUBLIC expertd_client expertd_test_support GTest::gmock
  PRIVATE expertd_grpc)
target_compile_options(expertd_service_harness PRIVATE -O0)
add_dependencies(expertd_service_harness expertd expertd_cpu expertd_mock)

expertd_test(service_test
  SOURCES inline_test.cc lifetime_test.cc limits_test.cc log_test.cc memory_test.cc parse_test.cc
          requests_test.cc
  PRIVATE expertd_grpc_transport expertd_proto expertd_ring expertd_service_harness ${CMAKE_DL_LIBS})

expertd_test(doors_test
  SOURCES doors_test.cc merge_test.cc plan_test.cc ring_test.cc
  PRIVATE expertd_proto expertd_ring expertd_service_harness)
set_target_properties(doors_test PROPERTIES UNITY_BUILD ON)

# It has the driver's name, so the client finds it loaded.
add_library(expertd_mock_driver SHARED mock_driver.cc)
expertd_expose_headers(expertd_mock_driver PRIVATE)
target_include_directories(expertd_mock_driver PRIVATE
  $<TARGET_PROPERTY:expertd_client,INTERFACE_INCLUDE_DIRECTORIES>)
target_link_libraries(expertd_mock_driver PRIVATE absl::statusor expertd_ring)
target_compile_options(expertd_mock_driver PRIVATE -O0)
if(EXPERTD_SANITIZE AND CMAKE_CXX_COMPILER_ID STREQUAL Clang)
  # Its functions declare only the arguments that they use.
  target_compile_options(expertd_mock_driver PRIVATE -fno-sanitize=function)
endif()
set_target_properties(expertd_mock_driver PROPERTIES OUTPUT_NAME cuda SOVERSION 1
  LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}/mock_driver)
add_executable(mock_frontend mock_frontend.cc)
expertd_expose_headers(mock_frontend PRIVATE)
target_link_libraries(mock_frontend PRIVATE expertd_client expertd_mock_driver expertd_test_support)
target_compile_options(mock_frontend PRIVATE -O0)
expertd_test(ordered_test
  SOURCES ordered_merge_test.cc ordered_poison_test.cc ordered_test.cc
  PRIVATE expertd_mock_driver expertd_service_harness)
set_target_properties(ordered_test PROPERTIES UNITY_BUILD ON)
add_dependencies(ordered_test mock_frontend)

# On the real driver.
expertd_test(doorbell_test SOURCES doorbell_test.cc
  PRIVATE expertd_client expertd_ring expertd_test_support)

expertd_test(scheduler_test SOURCES scheduler_test.cc PRIVATE expertd_scheduler)
target_compile_options(scheduler_test PRIVATE -O1)
