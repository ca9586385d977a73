# How a folder declares its targets.

# Lets `target`, and whatever links it, include this folder's headers by their
# path from the repository root. The root itself is on no include path, so a
# folder can include only what it links, and the layering cannot erode unseen.
function(expertd_expose_headers target scope)
  file(RELATIVE_PATH folder ${PROJECT_SOURCE_DIR} ${CMAKE_CURRENT_SOURCE_DIR})
  string(MAKE_C_IDENTIFIER ${folder} view)
  set(root ${PROJECT_BINARY_DIR}/include/${view})
  cmake_path(GET folder PARENT_PATH parent)
  file(MAKE_DIRECTORY ${root}/${parent})
  file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR} ${root}/${folder} SYMBOLIC)
  target_include_directories(${target} ${scope} $<BUILD_INTERFACE:${root}>)
endfunction()

# Compiles the sources of `target` as one file, but for those with options of their own. So no two
# may give the same name to something private.
function(expertd_unity target)
  set_target_properties(${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
endfunction()

# expertd_library(name [SOURCES ...] [PUBLIC libraries...] [PRIVATE libraries...] [PLAIN]). Unless
# PLAIN, it is a unity build with the common headers precompiled.
function(expertd_library name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "PLAIN" "" "SOURCES;PUBLIC;PRIVATE")
  if(arg_SOURCES)
    add_library(${name} STATIC ${arg_SOURCES})
    if(NOT arg_PLAIN)
      expertd_unity(${name})
      expertd_use_precompiled(${name} expertd_headers)
    endif()
    target_link_libraries(${name} PUBLIC ${arg_PUBLIC} PRIVATE ${arg_PRIVATE})
    expertd_expose_headers(${name} PUBLIC)
  else()
    add_library(${name} INTERFACE)
    target_link_libraries(${name} INTERFACE ${arg_PUBLIC})
    expertd_expose_headers(${name} INTERFACE)
  endif()
endfunction()

# expertd_module(name SOURCES ... [PRIVATE libraries...]) makes the target
# expertd_<name>, a kernel module that exports ExpertdGetModule and nothing else.
function(expertd_module name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "SOURCES;PRIVATE")
  set(target expertd_${name})
  set(exports ${PROJECT_SOURCE_DIR}/kernels/abi/exports.map)
  add_library(${target} MODULE ${arg_SOURCES})
  expertd_expose_headers(${target} PRIVATE)
  target_link_libraries(${target} PRIVATE expertd_abi ${arg_PRIVATE})
  target_link_options(${target} PRIVATE LINKER:--version-script=${exports} LINKER:--build-id)
  if(NOT EXPERTD_SANITIZE)  # Else it needs the sanitizer's runtime, which is in the program.
    target_link_options(${target} PRIVATE LINKER:--no-undefined)
  endif()
  set_target_properties(${target} PROPERTIES
    LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/${EXPERTD_MODULE_DIR}
    LINK_DEPENDS ${exports})
  install(TARGETS ${target} LIBRARY DESTINATION ${EXPERTD_MODULE_DIR} COMPONENT runtime)
endfunction()

# For a target that links GoogleMock. Assertions expand to much code that is slow to optimise and
# never hot.
function(expertd_test_code target)
  target_compile_options(${target} PRIVATE -O0)
  expertd_unity(${target})
  expertd_use_precompiled(${target} expertd_test_headers)
endfunction()

# expertd_test(name SOURCES ... [PRIVATE libraries...] [NO_MAIN] [NO_RUN]) makes a
# GoogleTest program, and unless NO_RUN has CTest run it whole.
function(expertd_test name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "NO_MAIN;NO_RUN" "" "SOURCES;PRIVATE")
  add_executable(${name} ${arg_SOURCES})
  expertd_expose_headers(${name} PRIVATE)
  target_link_libraries(${name} PRIVATE ${arg_PRIVATE} GTest::gmock)
  expertd_test_code(${name})
  if(NOT arg_NO_MAIN)
    target_link_libraries(${name} PRIVATE GTest::gmock_main)
  endif()
  if(NOT arg_NO_RUN)
    add_test(NAME ${name} COMMAND ${name})
    set_tests_properties(${name} PROPERTIES TIMEOUT 600)
  endif()
endfunction()

# Adds the objects of `library` to every program that is declared in `folder` or below it.
function(expertd_link_into_programs library folder)
  get_directory_property(targets DIRECTORY ${folder} BUILDSYSTEM_TARGETS)
  foreach(target IN LISTS targets)
    get_target_property(type ${target} TYPE)
    if(type STREQUAL EXECUTABLE)
      target_sources(${target} PRIVATE $<TARGET_OBJECTS:${library}>)
    endif()
  endforeach()
  get_directory_property(children DIRECTORY ${folder} SUBDIRECTORIES)
  foreach(child IN LISTS children)
    expertd_link_into_programs(${library} ${child})
  endforeach()
endfunction()
