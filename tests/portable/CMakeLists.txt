# The target expertd_portable_cuda: a test-only module that runs the portable kernels on an NVIDIA
# GPU. It is slow to compile and of no use without one, so it is built only when named.

if(NOT EXPERTD_CUDA)
  return()
endif()

add_library(expertd_portable_cuda MODULE EXCLUDE_FROM_ALL module.cu
            ${PROJECT_SOURCE_DIR}/kernels/gpu/cuda/device.cc)
target_include_directories(expertd_portable_cuda PRIVATE
  $<TARGET_PROPERTY:expertd_cuda,INCLUDE_DIRECTORIES>)
target_link_libraries(expertd_portable_cuda PRIVATE expertd_gpu expertd_gpu_runtime
                      CUDA::cudart_static ${CMAKE_DL_LIBS})
set_target_properties(expertd_portable_cuda PROPERTIES
  OUTPUT_NAME expertd_portable
  CUDA_ARCHITECTURES "${EXPERTD_CUDA_ARCHITECTURES}"
  LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/${EXPERTD_MODULE_DIR}-portable)
