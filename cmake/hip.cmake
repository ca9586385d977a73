# Finds a clang for AMD's GPUs and HIP's runtime, if there are any.

set(EXPERTD_HIP AUTO CACHE STRING "Build the HIP module: AUTO, ON or OFF")
set(EXPERTD_HIP_ARCHITECTURES "gfx90a;gfx942;gfx950;gfx1100" CACHE STRING
    "AMD GPUs to build machine code for")
set(EXPERTD_HIP_DEVICE_LIBS "" CACHE PATH
    "The folder of ocml.bc, for a compiler that does not find it itself")

if(NOT EXPERTD_HIP)
  return()
endif()

set(rocm $ENV{ROCM_PATH} /opt/rocm)
find_program(EXPERTD_HIP_COMPILER NAMES clang++ PATHS ${rocm} PATH_SUFFIXES llvm/bin lib/llvm/bin
             NO_DEFAULT_PATH)
find_path(EXPERTD_HIP_INCLUDE_DIR hip/hip_runtime_api.h HINTS ${rocm} PATH_SUFFIXES include)
find_library(EXPERTD_HIP_LIBRARY amdhip64 HINTS ${rocm} PATH_SUFFIXES lib)
if(NOT (EXPERTD_HIP_COMPILER AND EXPERTD_HIP_INCLUDE_DIR AND EXPERTD_HIP_LIBRARY))
  set(absent "No ROCm in ROCM_PATH or /opt/rocm")
  if(NOT EXPERTD_HIP STREQUAL "AUTO")
    message(FATAL_ERROR "${absent}, but EXPERTD_HIP is ${EXPERTD_HIP}")
  endif()
  message(STATUS "${absent}: the HIP module is left out")
  set(EXPERTD_HIP OFF)
  return()
endif()

execute_process(COMMAND ${EXPERTD_HIP_COMPILER} --target=amdgcn-amd-amdhsa -nogpulib
                        --print-supported-cpus OUTPUT_VARIABLE known ERROR_VARIABLE known)
set(EXPERTD_HIP_TARGETS "")
foreach(architecture IN LISTS EXPERTD_HIP_ARCHITECTURES)
  if(NOT architecture MATCHES "^gfx(9[0-9a-f][0-9a-f]|1[0-9][0-9][0-9a-f])$")
    message(FATAL_ERROR "EXPERTD_HIP_ARCHITECTURES has '${architecture}', but it takes plain "
                        "names from gfx900 up, such as gfx942;gfx1100")
  elseif(known MATCHES "${architecture}[ \n]")
    list(APPEND EXPERTD_HIP_TARGETS ${architecture})
  elseif(EXPERTD_WERROR)
    message(FATAL_ERROR "This HIP compiler does not know ${architecture}")
  else()
    message(STATUS "This HIP compiler does not know ${architecture}, which is left out")
  endif()
endforeach()
if(NOT EXPERTD_HIP_TARGETS)
  message(FATAL_ERROR "${EXPERTD_HIP_COMPILER} knows none of EXPERTD_HIP_ARCHITECTURES")
endif()
