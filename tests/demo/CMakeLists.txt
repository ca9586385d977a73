add_executable(expertd_demo main.cc oracle.cc)
expertd_expose_headers(expertd_demo PRIVATE)
expertd_unity(expertd_demo)
expertd_use_precompiled(expertd_demo expertd_headers)
target_link_libraries(expertd_demo PRIVATE expertd_client expertd_reference expertd_test_support
                      expertd_models absl::flags absl::flags_parse absl::str_format)
add_dependencies(expertd_demo expertd expertd_cpu)
# The CUDA module is most of the build, and of no use without NVIDIA's driver, or WSL's.
if(TARGET expertd_cuda AND (EXISTS /dev/nvidiactl OR EXISTS /dev/dxg OR EXISTS /proc/driver/nvidia))
  add_dependencies(expertd_demo expertd_cuda)
endif()

add_test(NAME demo COMMAND expertd_demo --experts=12 --tokens=1,19 --seconds=0)
set_tests_properties(demo PROPERTIES TIMEOUT 600)

add_test(NAME demo_help COMMAND expertd_demo --help)
set_tests_properties(demo_help PROPERTIES PASS_REGULAR_EXPRESSION "--seconds")

add_test(NAME demo_without_tmpdir COMMAND expertd_demo)
set_tests_properties(demo_without_tmpdir PROPERTIES
  ENVIRONMENT TMPDIR=${CMAKE_CURRENT_BINARY_DIR}/absent
  PASS_REGULAR_EXPRESSION "TMPDIR names a folder")
if(NOT TARGET expertd_cuda)  # The daemon would refuse to pass over a GPU that it can see.
  set_tests_properties(demo PROPERTIES ENVIRONMENT CUDA_VISIBLE_DEVICES=)
endif()
