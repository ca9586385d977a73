# Finds a clang for AMD's GPUs and HIP's runtime, if there are any.

set(EXPERTD_HIP AUTO CACHE STRING "Build the HIP module: AUTO, ON or OFF")
set(EXPERTD_HIP_ARCHITECTURES native CACHE STRING
    "AMD GPUs to build for: native, all, or a list such as gfx942;gfx1100")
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
  expertd_leave_out(HIP "there is no ROCm in ROCM_PATH or /opt/rocm")
endif()

execute_process(COMMAND ${EXPERTD_HIP_COMPILER} --target=amdgcn-amd-amdhsa -nogpulib
                        --print-supported-cpus OUTPUT_VARIABLE known ERROR_VARIABLE known)
set(supported "gfx(9[0-9a-f][0-9a-f]|1[0-9][0-9][0-9a-f])")
set(wanted ${EXPERTD_HIP_ARCHITECTURES})
if(wanted STREQUAL "native")
  file(REAL_PATH ${EXPERTD_HIP_COMPILER} compiler)
  cmake_path(GET compiler PARENT_PATH llvm_tools)
  expertd_present_cards(wanted "${supported}" ${llvm_tools}/amdgpu-arch)
endif()
if(wanted STREQUAL "all" OR "${wanted}" STREQUAL "")
  set(wanted gfx90a gfx942 gfx950 gfx1100)
endif()

set(EXPERTD_HIP_TARGETS "")
foreach(architecture IN LISTS wanted)
  if(NOT architecture MATCHES "^${supported}$")
    message(FATAL_ERROR "EXPERTD_HIP_ARCHITECTURES has '${architecture}', but it takes native, "
                        "all, or plain names from gfx900 up, such as gfx942;gfx1100")
  elseif(known MATCHES "${architecture}[ \n]")
    list(APPEND EXPERTD_HIP_TARGETS ${architecture})
  elseif(EXPERTD_WERROR AND NOT EXPERTD_HIP STREQUAL "AUTO")
    message(FATAL_ERROR "This HIP compiler does not know ${architecture}")
  else()
    message(STATUS "This HIP compiler does not know ${architecture}, which is left out")
  endif()
endforeach()
if(NOT EXPERTD_HIP_TARGETS)
  expertd_leave_out(HIP "${EXPERTD_HIP_COMPILER} knows none of EXPERTD_HIP_ARCHITECTURES")
endif()

cmake_path(GET EXPERTD_HIP_INCLUDE_DIR PARENT_PATH hip_root)
set(EXPERTD_HIP_COMPILE ${EXPERTD_HIP_COMPILER} ${EXPERTD_FOREIGN_TOOLCHAIN} --rocm-path=${hip_root})
list(TRANSFORM EXPERTD_HIP_TARGETS PREPEND --offload-arch= OUTPUT_VARIABLE options)
list(APPEND EXPERTD_HIP_COMPILE ${options})
if(EXPERTD_HIP_DEVICE_LIBS)
  list(APPEND EXPERTD_HIP_COMPILE --rocm-device-lib-path=${EXPERTD_HIP_DEVICE_LIBS})
endif()
cmake_path(GET EXPERTD_HIP_LIBRARY PARENT_PATH hip_libraries)
expertd_try_toolchain(HIP hip.hip ${EXPERTD_HIP_COMPILE} -fPIC -O2 -I${PROJECT_SOURCE_DIR}
                      -include kernels/gpu/hip/prelude.h -L${hip_libraries})
message(STATUS "The HIP module is built for ${EXPERTD_HIP_TARGETS}")
