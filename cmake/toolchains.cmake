# What the GPUs' toolchains share: each is optional, and its option is AUTO, ON or OFF.

# expertd_leave_out(CUDA|HIP|XPU reason) turns that module off and returns from the calling file.
# Only a module that was asked for by ON makes it an error.
macro(expertd_leave_out module reason)
  if(NOT EXPERTD_${module} STREQUAL "AUTO")
    message(FATAL_ERROR "EXPERTD_${module} is ${EXPERTD_${module}}, but ${reason}")
  endif()
  message(STATUS "The ${module} module is left out: ${reason}")
  set(EXPERTD_${module} OFF)
  return()
endmacro()

# expertd_try_toolchain(module source compiler flags...) builds a small library from that file of
# cmake/probes, and leaves the module out if that fails. A success is remembered. Under ON nothing
# is tried, since the build itself will show the error.
macro(expertd_try_toolchain module source)
  string(MD5 attempt "${ARGN}")
  if(EXPERTD_${module} STREQUAL "AUTO" AND NOT attempt STREQUAL "${EXPERTD_${module}_WORKS}")
    set(probe ${PROJECT_BINARY_DIR}/CMakeFiles/${source})
    execute_process(
      COMMAND ${ARGN} -std=c++20 -shared ${CMAKE_CURRENT_LIST_DIR}/probes/${source} -o ${probe}.so
      OUTPUT_FILE ${probe}.log ERROR_FILE ${probe}.log RESULT_VARIABLE failure)
    if(NOT failure EQUAL 0)
      expertd_leave_out(${module} "its compiler cannot build a small kernel; see ${probe}.log")
    endif()
    set(EXPERTD_${module}_WORKS ${attempt} CACHE INTERNAL "")
  endif()
endmacro()

# expertd_present_cards(variable pattern program arguments...) lists, once each, what matches
# `pattern` in the program's output. The list is empty if the program is absent or fails.
function(expertd_present_cards variable pattern)
  execute_process(COMMAND ${ARGN} OUTPUT_VARIABLE output ERROR_QUIET RESULT_VARIABLE failure
                  TIMEOUT 60)
  set(cards "")
  if(failure EQUAL 0)
    string(REGEX MATCHALL "${pattern}" cards "${output}")
    list(REMOVE_DUPLICATES cards)
  endif()
  set(${variable} "${cards}" PARENT_SCOPE)
endfunction()
