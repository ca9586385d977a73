# Stream-ordered calls.

# It has the driver's name, so the client finds it loaded.
add_library(expertd_mock_driver SHARED mock_driver.cc)
expertd_expose_headers(expertd_mock_driver PUBLIC)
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
target_link_libraries(mock_frontend PRIVATE expertd_client expertd_mock_driver expertd_test_support)
target_compile_options(mock_frontend PRIVATE -O0)
expertd_test(ordered_test
  SOURCES adoption_test.cc cached_test.cc mapped_indexer_test.cc mapped_test.cc
          ordered_merge_test.cc ordered_poison_test.cc ordered_test.cc ordered_unload_test.cc
          spread_test.cc
  PRIVATE expertd_mock_driver expertd_service_harness)
add_dependencies(ordered_test mock_frontend)

# On the real driver.
expertd_test(doorbell_test SOURCES doorbell_test.cc
  PRIVATE expertd_client expertd_ring expertd_test_support)
