# Finds Intel's SYCL compiler, if there is one.

set(EXPERTD_XPU AUTO CACHE STRING "Build the XPU module: AUTO, ON or OFF")
set(EXPERTD_SYCL_ROOT "" CACHE PATH
    "A prefix with icpx and Intel's OpenCL CPU runtime, on which tests run the GPU kernels")

if(NOT EXPERTD_XPU)
  return()
endif()

find_program(EXPERTD_ICPX icpx HINTS ${EXPERTD_SYCL_ROOT} ENV CMPLR_ROOT PATH_SUFFIXES bin
             PATHS /opt/intel/oneapi/compiler/latest)
execute_process(COMMAND ${EXPERTD_ICPX} --version OUTPUT_VARIABLE banner ERROR_QUIET)
string(REGEX MATCH "20[0-9][0-9]\\.[0-9]+" version "${banner}")
# 2025.1 lacks -foffload-fp32-prec-div, without which a GPU's divisions are not correctly rounded.
if(NOT version VERSION_GREATER_EQUAL 2025.2)
  expertd_leave_out(XPU "there is no icpx of oneAPI 2025.2 or later")
endif()

set(EXPERTD_SYCL ${EXPERTD_ICPX} -fsycl -fsycl-device-code-split=per_kernel
    -foffload-fp32-prec-div ${EXPERTD_FOREIGN_TOOLCHAIN})
# By default icpx assumes that no float is a NaN, and that a grid has fewer than 2^31 threads.
# The kernels stay SPIR-V, which the driver optimises for its GPU.
set(EXPERTD_SYCL_COMPILE ${EXPERTD_SYCL} -O1 -fp-model=precise -fno-sycl-id-queries-fit-in-int)
expertd_try_toolchain(XPU sycl.cpp ${EXPERTD_SYCL_COMPILE} -fPIC)

# expertd_sycl_module(name directory objects...) makes the target expertd_<name>.
function(expertd_sycl_module name directory)
  set(module ${PROJECT_BINARY_DIR}/${directory}/libexpertd_${name}.so)
  set(exports ${PROJECT_SOURCE_DIR}/kernels/abi/exports.map)
  cmake_path(GET EXPERTD_ICPX PARENT_PATH bin)
  file(MAKE_DIRECTORY ${PROJECT_BINARY_DIR}/${directory})
  add_custom_command(OUTPUT ${module}
    COMMAND ${EXPERTD_SYCL} -shared ${ARGN} $<TARGET_FILE:expertd_gpu> $<TARGET_FILE:expertd_image>
            -Wl,-rpath,${bin}/../lib -Wl,--version-script=${exports} -o ${module}
    DEPENDS ${ARGN} ${exports} expertd_gpu expertd_image
    VERBATIM)
  add_custom_target(expertd_${name} ALL DEPENDS ${module})
endfunction()
