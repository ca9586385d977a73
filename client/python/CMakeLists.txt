# The Python package. pip builds it through pyproject.toml. Any other build assembles an
# importable one in build/python, out of links to the sources and the programs.

option(EXPERTD_PYTHON "Build the Python package, for the interpreter Python_EXECUTABLE" OFF)
if(NOT EXPERTD_PYTHON)
  return()
endif()

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
if(NOT nanobind_ROOT)
  execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir OUTPUT_VARIABLE nanobind_ROOT
                  OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
endif()
find_package(nanobind CONFIG REQUIRED)

set(package ${PROJECT_BINARY_DIR}/python/expertd)
# A wheel leaves nanobind's runtime to the package nanobind-backend, and so suits every Python from
# 3.10 on. In build/python the runtime is linked in, so that tests can use it from any environment.
if(SKBUILD)
  set(runtime BACKEND_MODULE nanobind_backend)
else()
  set(runtime NB_STATIC)
endif()
nanobind_add_module(expertd_native ${runtime} NOMINSIZE NB_SUPPRESS_WARNINGS NB_DOMAIN expertd
  native/call.cc native/dlpack.cc native/module.cc native/ops.cc native/session.cc
  native/signals.cc)
expertd_expose_headers(expertd_native PRIVATE)
expertd_unity(expertd_native)
target_link_libraries(expertd_native PRIVATE expertd_abi expertd_client expertd_common
                      absl::function_ref absl::strings)
target_compile_definitions(expertd_native PRIVATE EXPERTD_VERSION="${PROJECT_VERSION}")
# torch and grpcio bring their own Protobuf and Abseil.
target_link_options(expertd_native PRIVATE LINKER:--exclude-libs,ALL)
set_target_properties(expertd_native PROPERTIES OUTPUT_NAME _native
                      LIBRARY_OUTPUT_DIRECTORY ${package})
if(SKBUILD)
  install(TARGETS expertd_native LIBRARY DESTINATION . COMPONENT runtime)
  return()
endif()

expertd_unity(nanobind-static)
file(MAKE_DIRECTORY ${package}/bin ${package}/lib)
file(GLOB links ${package}/*.py)
foreach(link IN LISTS links)
  file(REMOVE ${link})
endforeach()
file(GLOB sources CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR}/expertd expertd/*)
list(REMOVE_ITEM sources __pycache__)
foreach(source IN LISTS sources)
  file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR}/expertd/${source} ${package}/${source} SYMBOLIC)
endforeach()
foreach(product bin/expertd bin/expertctl ${EXPERTD_MODULE_DIR})
  file(CREATE_LINK ${PROJECT_BINARY_DIR}/${product} ${package}/${product} SYMBOLIC)
endforeach()
