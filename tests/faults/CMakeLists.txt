foreach(program doomed_client soak_client)
  add_executable(${program} ${program}.cc)
  target_link_libraries(${program} PRIVATE expertd_client)
  expertd_use_precompiled(${program} expertd_headers)
endforeach()

expertd_test(faults_test SOURCES faults_test.cc soak_test.cc
  PRIVATE expertd_proto expertd_service_harness)
if(EXPERTD_SANITIZE)
  target_compile_definitions(faults_test PRIVATE EXPERTD_SANITIZED)
endif()
add_dependencies(faults_test doomed_client soak_client)

add_library(expertd_stray MODULE stray_gpu.cc)
target_link_libraries(expertd_stray PRIVATE expertd_abi ${CMAKE_DL_LIBS})
add_library(expertd_limited_kernel MODULE limited_kernel.cc)
target_link_libraries(expertd_limited_kernel PRIVATE ${CMAKE_DL_LIBS})
set_target_properties(expertd_stray expertd_limited_kernel PROPERTIES
  LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/${EXPERTD_MODULE_DIR}-test)
