# Finds a CUDA compiler, if there is one. kernels/gpu/cuda chooses each file's targets.

set(EXPERTD_CUDA AUTO CACHE STRING "Build the CUDA module: AUTO, ON or OFF")
set(EXPERTD_CUDA_ARCHITECTURES "80;90;100" CACHE STRING
    "Compute capabilities to build machine code for; the newest also gets PTX")

if(EXPERTD_CUDA STREQUAL "AUTO")
  include(CheckLanguage)
  check_language(CUDA)
  if(CMAKE_CUDA_COMPILER)
    execute_process(COMMAND ${CMAKE_CUDA_COMPILER} --version OUTPUT_VARIABLE banner)
    string(REGEX MATCH "release ([0-9]+)" release "${banner}")
  endif()
  if(release AND CMAKE_MATCH_1 GREATER_EQUAL 12)
    set(EXPERTD_CUDA ON)
  else()
    set(EXPERTD_CUDA OFF)
    message(STATUS "No CUDA compiler of release 12 or later: the CUDA module is left out")
  endif()
endif()

if(EXPERTD_CUDA)
  set(CMAKE_CUDA_ARCHITECTURES OFF)
  enable_language(CUDA)
  find_package(CUDAToolkit 12.0 REQUIRED)
  set(CMAKE_CUDA_STANDARD 20)
  set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
  # Debian 12's CMake 3.25.1 is one patch short of knowing nvcc's flag.
  set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
  set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
endif()
