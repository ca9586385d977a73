# Precompiled headers. Without them, most of a file's time goes to the standard library, Abseil
# and GoogleTest.

set(EXPERTD_COMMON_HEADERS
    <algorithm> <atomic> <chrono> <cmath> <condition_variable> <filesystem> <functional> <map>
    <memory> <mutex> <optional> <set> <span> <string> <thread> <vector>
    <absl/status/statusor.h> <absl/strings/str_cat.h> <absl/strings/str_format.h>
    <absl/strings/str_join.h> <absl/time/time.h>)

# GCC parses the headers again if a file's flags do not fit, where clang would stop.
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  add_compile_options($<$<COMPILE_LANGUAGE:CXX>:-Wno-error=invalid-pch>)
else()
  set(CMAKE_DISABLE_PRECOMPILE_HEADERS ON)
endif()

# expertd_precompiled(name HEADERS ... [PRIVATE libraries...]) makes a set for targets to share.
function(expertd_precompiled name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "HEADERS;PRIVATE")
  file(CONFIGURE OUTPUT ${name}.cc CONTENT "")
  add_library(${name} STATIC EXCLUDE_FROM_ALL ${CMAKE_CURRENT_BINARY_DIR}/${name}.cc)
  target_precompile_headers(${name} PRIVATE ${arg_HEADERS})
  target_link_libraries(${name} PRIVATE ${arg_PRIVATE})
  target_compile_options(${name} PRIVATE -pthread)
endfunction()

# `target` must have hidden visibility, and the set's level of optimisation.
function(expertd_use_precompiled target set)
  if(CMAKE_DISABLE_PRECOMPILE_HEADERS)
    return()
  endif()
  target_precompile_headers(${target} REUSE_FROM ${set})
  # These must match the set's. Programs have -fPIE, and only some libraries bring -pthread.
  target_compile_options(${target} PRIVATE -fPIC -pthread)
  cmake_language(EVAL CODE "cmake_language(DEFER CALL expertd_skip_precompiled ${target})")
endfunction()

# Leaves out the sources with options of their own, which a precompiled header would override.
function(expertd_skip_precompiled target)
  get_target_property(sources ${target} SOURCES)
  foreach(source IN LISTS sources)
    get_source_file_property(options ${source} COMPILE_OPTIONS)
    if(options)
      set_source_files_properties(${source} PROPERTIES SKIP_PRECOMPILE_HEADERS ON)
    endif()
  endforeach()
endfunction()

expertd_precompiled(expertd_headers HEADERS ${EXPERTD_COMMON_HEADERS} PRIVATE absl::statusor)
