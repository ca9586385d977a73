find_package(PkgConfig REQUIRED)
pkg_check_modules(microhttpd REQUIRED IMPORTED_TARGET libmicrohttpd>=0.9.72)
find_package(ZLIB REQUIRED)

add_executable(expertd devices.cc flags.cc gpu_presence.cc heap.cc lifetime.cc main.cc
               metrics_port.cc stated_gpu.cc watchdog.cc)
expertd_expose_headers(expertd PRIVATE)
expertd_unity(expertd)
target_link_libraries(expertd PRIVATE expertd_common expertd_grpc_transport absl::flags
                      absl::flags_parse PkgConfig::microhttpd spdlog::spdlog ZLIB::ZLIB ${CMAKE_DL_LIBS})
# Reflection looks service.proto up by name, and no symbol refers to it.
set_target_properties(expertd PROPERTIES LINK_LIBRARY_OVERRIDE "WHOLE_ARCHIVE,expertd_proto")
# A shared Abseil knows a bool flag by the address of a symbol, which must not be hidden from it.
set_target_properties(expertd PROPERTIES CXX_VISIBILITY_PRESET default)
install(TARGETS expertd RUNTIME COMPONENT runtime)
