expertd_test(client_test SOURCES client_test.cc
             PRIVATE expertd_client expertd_abi expertd_proto expertd_test_support)
add_dependencies(client_test expertd expertd_cpu)

# A program of its own, as client_test forks and this one has a server's threads.
expertd_test(cancelled_test SOURCES cancelled_test.cc
             PRIVATE expertd_client expertd_test_support gRPC::grpc++)

expertd_test(client_limits_test SOURCES giving_up_test.cc resources_test.cc
             PRIVATE expertd_service_harness)

expertd_test(stream_mark_test SOURCES stream_mark_test.cc
             PRIVATE expertd_mock_driver expertd_service_harness)

add_test(NAME client_package_test
  COMMAND ${CMAKE_COMMAND} -DBUILD=${PROJECT_BINARY_DIR} -DEXAMPLE=${PROJECT_SOURCE_DIR}/examples/cpp
          -DCOMPILER=${CMAKE_CXX_COMPILER} "-DFLAGS=${CMAKE_CXX_FLAGS}"
          "-DGENERATOR=${CMAKE_GENERATOR}" -P ${CMAKE_CURRENT_SOURCE_DIR}/package_test.cmake)
set_tests_properties(client_package_test PROPERTIES TIMEOUT 600)

# Gives clang-tidy a command for the example, which the test above builds.
add_executable(client_example EXCLUDE_FROM_ALL ${PROJECT_SOURCE_DIR}/examples/cpp/route.cc)
target_link_libraries(client_example PRIVATE expertd::client)
