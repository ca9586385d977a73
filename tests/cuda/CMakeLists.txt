if(NOT EXPERTD_CUDA OR NOT 90 IN_LIST EXPERTD_CUDA_ARCHITECTURES)
  return()
endif()

expertd_test(cuda_choice_test
  SOURCES choice_test.cc device_pointers_test.cc
          ${PROJECT_SOURCE_DIR}/kernels/gpu/cuda/device_pointers.cc
  PRIVATE expertd_device expertd_test_support)
target_include_directories(cuda_choice_test PRIVATE $<TARGET_PROPERTY:expertd_cuda,INCLUDE_DIRECTORIES>)
add_dependencies(cuda_choice_test expertd_cuda)
