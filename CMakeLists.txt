cmake_minimum_required(VERSION 3.25)
project(expertd VERSION 0.1.0 LANGUAGES C CXX)

option(EXPERTD_TESTS "Build the tests and the demo" ON)
option(EXPERTD_WERROR "Treat compiler warnings as errors" OFF)

include(GNUInstallDirs)
include(cmake/settings.cmake)
include(cmake/dependencies.cmake)
include(cmake/targets.cmake)
include(cmake/cuda.cmake)
include(cmake/foreign.cmake)
include(cmake/hip.cmake)
include(cmake/sycl.cmake)

set(parts common proto kernels/abi kernels/ops kernels/layer kernels/reference kernels/cpu
          kernels/gpu/runtime kernels/gpu/portable kernels/gpu/common service client/cpp client/cli
          client/python)
if(EXPERTD_CUDA)
  list(APPEND parts kernels/gpu/cuda)
endif()
if(EXPERTD_HIP OR EXPERTD_XPU)
  list(APPEND parts kernels/gpu/hip)
endif()
if(EXPERTD_XPU)
  list(APPEND parts kernels/gpu/xpu)
endif()
if(EXPERTD_TESTS)
  enable_testing()
  find_package(GTest REQUIRED)
  list(APPEND parts tests/support tests/ops tests/cpu tests/hip tests/lanes tests/portable
       tests/conformance tests/weights tests/service tests/client tests/faults tests/fuzz
       tests/demo tests/selftest tests/bench)
elseif(EXPERTD_HIP OR EXPERTD_XPU)
  # These modules are untried on hardware, so they always come with their self-test.
  list(APPEND parts tests/support tests/conformance tests/selftest)
endif()
foreach(part IN LISTS parts)
  add_subdirectory(${part})
endforeach()
if(EXPERTD_TESTS AND EXPERTD_SANITIZE STREQUAL thread)
  expertd_link_into_programs(expertd_tsan ${PROJECT_SOURCE_DIR})
endif()
