# The HIP module. It compiles kernels/gpu/runtime against as_cuda/.

# tests/lanes runs matrix_product.h without a HIP compiler.
expertd_library(expertd_hip_headers PUBLIC expertd_gpu)
if(NOT EXPERTD_HIP)
  return()
endif()

set(as_cuda ${CMAKE_CURRENT_SOURCE_DIR}/as_cuda)

add_library(expertd_hip_device_headers INTERFACE)
target_link_libraries(expertd_hip_device_headers INTERFACE expertd_hip_headers expertd_gpu_runtime)
expertd_foreign_objects(kernels SOURCES module.hip HEADERS expertd_hip_device_headers
  COMMAND ${EXPERTD_HIP_COMPILE} -O2 -I${as_cuda} -include kernels/gpu/hip/prelude.h -x hip)

expertd_module(hip SOURCES device.cc ${kernels}
               PRIVATE expertd_gpu expertd_gpu_runtime ${EXPERTD_HIP_LIBRARY})
list(JOIN EXPERTD_HIP_TARGETS " " targets)
target_compile_definitions(expertd_hip PRIVATE __HIP_PLATFORM_AMD__ EXPERTD_HIP_TARGETS="${targets}")
target_include_directories(expertd_hip PRIVATE ${as_cuda})
target_include_directories(expertd_hip SYSTEM PRIVATE ${EXPERTD_HIP_INCLUDE_DIR})
# HIP marks every result as one to use, even where nothing can be done about a failure.
target_compile_options(expertd_hip PRIVATE -Wno-unused-result -Wno-unused-value)
set_target_properties(expertd_hip PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
